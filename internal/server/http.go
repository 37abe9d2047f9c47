package server

import (
	"io"
	"log/slog"
	"math"
	"mime"
	"net/http"
	"strings"
	"time"

	"connectrpc.com/connect/v2"
	"connectrpc.com/connect/v2/connecthttp"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/fedrelay/fedrelay/internal/page"
	"github.com/fedrelay/fedrelay/internal/refusal"
	"github.com/fedrelay/fedrelay/internal/tenant"
	"github.com/fedrelay/fedrelay/relay/apiv1/apiv1connect"
)

// What a client that stalls can hold, and for how long.
const (
	maxConnections = 4096 // further ones wait in the kernel's backlog
	maxHeaderBytes = 32 << 10
	headerTimeout  = 10 * time.Second
	requestTimeout = time.Minute
	idleTimeout    = 2 * time.Minute
	// callTimeout spans reading the request, a long poll and writing the answer.
	callTimeout = 5 * time.Minute
)

func (s *Server) newHTTPServer() *http.Server {
	calls := http.NewServeMux()
	connecthttp.Mount(calls, s.rpc,
		connecthttp.WithCodecs(newBinaryCodec(), newJSONCodec()),
		connecthttp.WithReadMaxBytes(maxRequestBytes),
		// Most clients offer gzip unasked, and it would cost more than the rest of a Fetch.
		connecthttp.WithCompressMinBytes(math.MaxInt),
	)
	calls.HandleFunc("/", func(w http.ResponseWriter, r *http.Request) { s.refuse(w, r, errNoSuchCall) })

	mux := http.NewServeMux()
	page.Mount(mux)
	mux.HandleFunc("GET /healthz", func(w http.ResponseWriter, _ *http.Request) { _, _ = io.WriteString(w, "ok\n") })
	mux.HandleFunc("GET /readyz", s.ready)
	mux.Handle("GET /metrics", s.only(tenant.Monitor, promhttp.HandlerFor(s.cfg.Registry, promhttp.HandlerOpts{})))
	mux.Handle(apiv1connect.AdminServiceBackupProcedure, s.authenticate(s.requireCall(unhurried(calls))))
	mux.Handle("/debug/pprof/", s.only(tenant.Admin, s.profiler()))
	mux.Handle("/", s.authenticate(s.requireCall(calls)))

	var protocols http.Protocols
	protocols.SetHTTP1(true)
	protocols.SetHTTP2(true)
	protocols.SetUnencryptedHTTP2(true)
	return &http.Server{
		Handler:           limitUploads(mux),
		Protocols:         &protocols,
		MaxHeaderBytes:    maxHeaderBytes,
		ReadHeaderTimeout: headerTimeout,
		ReadTimeout:       requestTimeout,
		WriteTimeout:      callTimeout,
		IdleTimeout:       idleTimeout,
		HTTP2:             &http.HTTP2Config{WriteByteTimeout: requestTimeout},
		// Anyone who can reach the port can cause these lines, at any rate.
		ErrorLog: slog.NewLogLogger(s.cfg.Log.Handler(), slog.LevelDebug),
	}
}

// unhurried lets an answer take as long as it needs, while the client keeps reading.
func unhurried(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) { next.ServeHTTP(unhurriedWriter{w}, r) })
}

type unhurriedWriter struct{ http.ResponseWriter }

func (w unhurriedWriter) Write(b []byte) (int, error) {
	if err := http.NewResponseController(w.ResponseWriter).SetWriteDeadline(time.Now().Add(callTimeout)); err != nil {
		return 0, err
	}
	return w.ResponseWriter.Write(b)
}

// Flush is what Connect asks of a writer that it streams to.
func (w unhurriedWriter) Flush() {
	_ = http.NewResponseController(w.ResponseWriter).Flush() // The next Write fails too.
}

func (s *Server) ready(w http.ResponseWriter, _ *http.Request) {
	if s.stopping.Err() != nil {
		http.Error(w, "stopping", http.StatusServiceUnavailable)
		return
	}
	_, _ = io.WriteString(w, "ready\n")
}

// requireCall explains what Connect would refuse with a bare status, such as
// curl's default content type.
func (s *Server) requireCall(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		kind, _, _ := mime.ParseMediaType(r.Header.Get("Content-Type"))
		known := kind == "application/json" || kind == "application/proto" ||
			strings.HasPrefix(kind, "application/grpc") || strings.HasPrefix(kind, "application/connect+")
		switch encoding := r.Header.Get("Content-Encoding"); {
		case r.Method != http.MethodPost || !known:
			s.refuse(w, r, refusal.Errorf(refusal.Invalid,
				`a call is a POST with "Content-Type: application/json" or application/proto, or is gRPC`))
		case encoding != "" && encoding != connect.CompressionNameIdentity && encoding != connect.CompressionNameGzip:
			s.refuse(w, r, refusal.Errorf(refusal.Invalid, "unknown Content-Encoding; use gzip, or none"))
		default:
			next.ServeHTTP(w, r)
		}
	})
}

// refuse fails a request that has not reached a service, in the protocol that it came in.
func (s *Server) refuse(w http.ResponseWriter, r *http.Request, err error) {
	_ = connecthttp.NewErrorWriter().Write(w, r, s.fail(connect.Spec{}, err)) // It fails if the client has gone.
}
