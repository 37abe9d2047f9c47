# deploy/release runs nfpm with this, in the directory that it archives.
name: fedrelay
arch: ${ARCH}
version: ${VERSION}
section: net
maintainer: The fedrelay authors <fedrelay@fedrelay.invalid>
homepage: https://github.com/fedrelay/fedrelay
description: |-
  relay that carries messages and replicates records between domains
  Each peer has its own durable, encrypted queue, and a deleted record stays
  deleted. The service is not enabled until a relay has been made; see
  /usr/share/doc/fedrelay/docs/deployment.md.
depends: [passwd]
recommends: [ca-certificates]
umask: 0o022

# The package owns nothing under /var/lib/fedrelay, so dpkg removes nothing there.
contents:
  - {src: fedrelay, dst: /usr/bin/fedrelay}
  - {src: deploy/deb/fedrelay.service, dst: /lib/systemd/system/fedrelay.service}
  - {src: deploy/deb/sysctl.conf, dst: /usr/lib/sysctl.d/30-fedrelay.conf}
  - {src: completions/fedrelay.bash, dst: /usr/share/bash-completion/completions/fedrelay}
  - {src: completions/fedrelay.zsh, dst: /usr/share/zsh/vendor-completions/_fedrelay}
  - {src: completions/fedrelay.fish, dst: /usr/share/fish/vendor_completions.d/fedrelay.fish}
  - {src: deploy/prometheus/alerts.yml, dst: /usr/share/fedrelay/alerts.yml}
  - {src: deploy/grafana/fedrelay.json, dst: /usr/share/fedrelay/grafana.json}
  - {src: deploy/deb/master-key.conf, dst: /usr/share/fedrelay/master-key.conf}
  - {src: README.md, dst: /usr/share/doc/fedrelay/README.md}
  - {src: docs, dst: /usr/share/doc/fedrelay/docs, type: tree}
  - {src: examples, dst: /usr/share/doc/fedrelay/examples, type: tree}

scripts:
  postinstall: deploy/deb/postinst
  preremove: deploy/deb/prerm
  postremove: deploy/deb/postrm
