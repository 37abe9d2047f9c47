package config

import (
	"fmt"
	"slices"
	"strings"

	"github.com/fedrelay/fedrelay/conflict"
	"github.com/fedrelay/fedrelay/internal/tomlfile"
)

const (
	appendOnly  = string(conflict.AppendOnly)
	domainMerge = string(conflict.DomainMerge)
)

func policies() []string {
	var names []string
	for _, p := range conflict.Policies() {
		names = append(names, string(p))
	}
	return names
}

func (r *Relay) addCollection(name string, f *tomlfile.File) error {
	if err := CheckCollectionName(name); err != nil {
		return f.Errorf("file name", "%w", err)
	}
	c := DefaultCollection()
	c.Name = name
	err := f.Decode(tomlfile.Fields{
		"policy":           text(&c.Policy, parsePolicy),
		"merge":            text(&c.Merge, verbatim),
		"writers":          list(&c.Writers, ParseDomain),
		"readers":          list(&c.Readers, ParseDomain),
		"owned":            flag(&c.Owned),
		"allow_recreate":   flag(&c.AllowRecreate),
		"max_bytes":        size(&c.MaxBytes, 1, maxAmount),
		"dedup_window":     duration(&c.DedupWindow),
		"recovery_timeout": duration(&c.RecoveryTimeout),
	})
	if err != nil {
		return err
	}
	if err := c.checkPolicy(f); err != nil {
		return err
	}
	if err := c.checkMembers(f, r.Domain); err != nil {
		return err
	}
	c.Owned = c.Owned || c.Policy == appendOnly
	c.Writers = slices.Compact(slices.Sorted(slices.Values(c.Writers)))
	c.Readers = slices.Compact(slices.Sorted(slices.Values(c.Readers)))
	r.Collections[name] = c
	return nil
}

func parsePolicy(s string) (string, error) {
	if !slices.Contains(policies(), s) {
		return "", fmt.Errorf("%q is not a policy; choose one of %s", s, strings.Join(policies(), ", "))
	}
	return s, nil
}

func (c *Collection) checkPolicy(f *tomlfile.File) error {
	switch {
	case c.Policy == "":
		return f.Errorf("policy", "is missing, and there is no default; choose one of %s", strings.Join(policies(), ", "))
	case c.Policy == domainMerge && c.Merge == "":
		return f.Errorf("merge", "is missing, and %s needs it; choose set, max-map, or one that your program registers", c.Policy)
	case c.Policy != domainMerge && c.Merge != "":
		return f.Errorf("merge", "has no effect under %s; remove it, or use the policy %s", c.Policy, domainMerge)
	case c.Policy == appendOnly && c.AllowRecreate:
		return f.Errorf("allow_recreate", "%s writes each key once; remove this, or choose another policy", c.Policy)
	case c.Policy == appendOnly && f.Has("owned") && !c.Owned:
		return f.Errorf("owned", "%s is always owned; remove this, or choose another policy", c.Policy)
	}
	return nil
}

func (c *Collection) checkMembers(f *tomlfile.File, self string) error {
	if len(c.Writers) == 0 {
		return f.Errorf("writers", "names no domain; list at least one")
	}
	for _, reader := range c.Readers {
		if slices.Contains(c.Writers, reader) {
			return f.Errorf("readers", "%s is also a writer; writers read too, so keep it in one list", reader)
		}
	}
	if !slices.Contains(c.Writers, self) && !slices.Contains(c.Readers, self) {
		return f.Errorf("writers", "this relay's domain, %s, is not a member; add it to writers or readers", self)
	}
	return nil
}
