package suite

import (
	"context"
	"slices"
	"time"

	"github.com/fedrelay/fedrelay/bench/internal/load"
	"github.com/fedrelay/fedrelay/bench/internal/report"
)

// scenario is some trials that take turns, and the goals for their figures.
type scenario struct {
	name, title string
	trials      func(*Suite) []trial
	goals       []report.Goal
	// compares means that rivals take part, anyPair that an operator's own will
	// do, and records that the pair carries those.
	compares, anyPair, records bool
	// long means that a run takes minutes.
	long bool
	// onlyNamed keeps it out of a run of all.
	onlyNamed bool
	// needs, if set, says what the machine lacks for it.
	needs func() error
}

// trial measures one subject once, in a lab of its own.
type trial struct {
	subject string
	run     func(context.Context, *run) error
}

func always(trials ...trial) func(*Suite) []trial { return func(*Suite) []trial { return trials } }

var (
	throughput    = report.Metric{Name: "throughput", Unit: "a second"}
	fillSpeed     = report.Metric{Name: "speed to fill", Unit: "a second"}
	drainSpeed    = report.Metric{Name: "speed to drain", Unit: "a second"}
	latencyP50    = report.Metric{Name: "latency p50", Unit: "ms"}
	latencyP99    = report.Metric{Name: "latency p99", Unit: "ms"}
	commitP99     = report.Metric{Name: "commit p99", Unit: "ms"}
	cpuEach       = report.Metric{Name: "CPU of both servers", Unit: "µs each"}
	idleCPU       = report.Metric{Name: "idle CPU", Unit: "% of a core"}
	peakMemory    = report.Metric{Name: "peak memory", Unit: "MiB"}
	idleMemory    = report.Metric{Name: "idle memory", Unit: "MiB"}
	amplification = report.Metric{Name: "write amplification", Unit: "× payload"}
	wireEach      = report.Metric{Name: "on the wire", Unit: "B each"}
	diskEach      = report.Metric{Name: "on disk, queued", Unit: "B each"}
	diskLeft      = report.Metric{Name: "on disk, delivered", Unit: "B an id"}
	restartEmpty  = report.Metric{Name: "SIGKILL to ready, empty", Unit: "ms"}
	restartFull   = report.Metric{Name: "SIGKILL to ready, full", Unit: "ms"}
	firstAnswer   = report.Metric{Name: "SIGKILL to an id's lookup, full", Unit: "ms"}
)

// Subjects other than systems.
const (
	bareStream   = "bare QUIC stream"
	amongDead    = "with dead peers"
	alone        = "without them"
	manyBoxes    = "many mailboxes"
	oneBox       = "one mailbox"
	large, small = "large", "a tenth as large"
	first, later = "the first speed", "after the backlog"
)

const (
	runTime = 3 * time.Second
	// idsAlone is what a store may keep for each id once the messages have gone:
	// 24 bytes of hashes, and half as much again for its logs and indexes.
	idsAlone = 36
)

// bulk is the workload that most scenarios vary.
func bulk() load.Workload { return load.Workload{Size: 256, Batch: 1000, Duration: runTime} }

func scenarios() []scenario {
	const must, aim = report.Must, report.Aim
	return append([]scenario{
		comparison("bulk", "256 B, 1,000 to a call", bulk(),
			atLeast(must, fedrelay, throughput, 2, NATSDefault), atLeast(aim, fedrelay, throughput, 4, NATSDefault)),
		comparison("bulk-4k", "4 KiB, 1,000 to a call", load.Workload{Size: 4096, Batch: 1000, Duration: runTime},
			atLeast(must, fedrelay, throughput, 6, NATSAlways), atLeast(aim, fedrelay, throughput, 1, NATSDefault)),
		comparison("producers", "64 producers, one message of 256 B to a call", load.Workload{Size: 256, Batch: 1, Producers: 64, Duration: runTime},
			atLeast(must, fedrelay, throughput, 4, NATSAlways), atLeast(aim, fedrelay, throughput, 1, NATSDefault)),
		// The producers take turns, so that a slow call does not hold up the next.
		comparison("latency", "200 messages of 256 B a second", load.Workload{Size: 256, Batch: 1, Producers: 8, Rate: 200, Duration: 4 * time.Second},
			atMost(must, fedrelay, latencyP50, 1, NATSAlways), atMost(aim, fedrelay, latencyP50, 0.5, NATSAlways),
			atMost(must, fedrelay, latencyP99, 1, NATSAlways), atMost(aim, fedrelay, latencyP99, 0.5, NATSAlways)),
		comparison("records", "Replicated puts of 256 B, 100 to a call", puts(),
			atLeast(must, fedrelay, throughput, 5, NATSAlways), atLeast(aim, fedrelay, throughput, 1, NATSDefault)),
		far(),
		farLossy(),
		{
			name: "dead-peers", title: "Nine peers in ten dead, with backlogs",
			trials: always(trial{amongDead, besideDeadPeers(9)}, trial{alone, besideDeadPeers(0)}),
			goals:  []report.Goal{atLeast(must, amongDead, throughput, 0.9, alone), atLeast(aim, amongDead, throughput, 0.99, alone)},
		},
		{
			name: "idle-peers", title: "1,000 unreachable peers, 1,000 messages queued for each", long: true,
			trials: always(trial{fedrelay, idlePeers}),
			goals:  slices.Concat(limits(fedrelay, peakMemory, 256, 128), limits(fedrelay, idleCPU, 3, 1)),
		},
		{
			name: "mailboxes", title: "100,000 mailboxes at one peer, 10 messages each",
			trials: always(trial{manyBoxes, spreadOver(100_000)}, trial{oneBox, spreadOver(1)}),
			goals:  []report.Goal{atLeast(must, manyBoxes, throughput, 0.5, oneBox), atLeast(aim, manyBoxes, throughput, 1, oneBox)},
		},
		{
			name: "backlog", title: "A backlog of 10 million messages, and after it", long: true,
			trials: always(trial{large, largeBacklog}, trial{small, smallBacklog}),
			goals: slices.Concat([]report.Goal{
				atLeast(must, large, fillSpeed, 0.8, small), atLeast(aim, large, fillSpeed, 0.95, small),
				atLeast(must, large, drainSpeed, 0.8, small), atLeast(aim, large, drainSpeed, 0.95, small),
				atLeast(must, later, throughput, 0.8, first), atLeast(aim, later, throughput, 0.95, first),
				atMost(must, later, diskLeft, idsAlone, ""),
			}, limits(large, peakMemory, 512, 256)),
		},
		{
			name: "new-member", title: "A new member fetches 1 million records",
			trials: always(trial{large, newMember(1_000_000)}, trial{small, newMember(100_000)}),
			goals: []report.Goal{
				atLeast(must, large, throughput, 0.7, small), atLeast(aim, large, throughput, 0.9, small),
				atMost(must, large, peakMemory, 256, ""),
			},
		},
		{name: "cost", title: "What a message of 256 B costs, 1,000 to a call", trials: always(trial{fedrelay, cost})},
	}, slices.Concat(attachmentScenarios(), outboxScenarios(), clusterScenarios(), []scenario{soakScenario()})...)
}

// puts has ten writers, which makes 1,000 puts in flight, as bulk has messages.
func puts() load.Workload {
	return load.Workload{Size: 256, Batch: 100, Producers: 10, Duration: runTime, Unordered: true}
}

// atLeast bounds a subject's figure, as a multiple of a baseline subject's if one is named.
func atLeast(level report.Level, subject string, metric report.Metric, bound float64, baseline string) report.Goal {
	g := report.Goal{Level: level, Figure: report.Key{Subject: subject, Metric: metric}, Bound: bound}
	if baseline != "" {
		g.Baseline = report.Key{Subject: baseline, Metric: metric}
	}
	return g
}

func atMost(level report.Level, subject string, metric report.Metric, bound float64, baseline string) report.Goal {
	g := atLeast(level, subject, metric, bound, baseline)
	g.AtMost = true
	return g
}

func limits(subject string, metric report.Metric, must, aim float64) []report.Goal {
	return []report.Goal{atMost(report.Must, subject, metric, must, ""), atMost(report.Aim, subject, metric, aim, "")}
}
