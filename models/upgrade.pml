/*
 * A rolling upgrade of one store. The previous release and the new one take
 * turns at it in any order, a transaction at a time. That covers two nodes that
 * share a store, and one node that is upgraded and rolled back at will. The new
 * release may crash between any two commits, and the operator finalizes whenever
 * they like. Every read by either release returns what was last written, and the
 * upgrade ends once it is finalized.
 *
 * The migration copies each row from an old table to a new one. The names in
 * comments are those of the code that each rule follows.
 */

#ifdef DEEP
#define KEYS    3
#define WRITES  5
#define CRASHES 3
#else
#define KEYS    2
#define WRITES  3
#define CRASHES 2
#endif

mtype = { Waiting, Backfilling, Backfilled, Contracting, Done };

/* The store. A value of 0 is no row. */
byte oldTable[KEYS], newTable[KEYS];
mtype stage = Waiting;
byte checkpoint;
bool needsNew;           /* Journal.Needs */

bool reversible;         /* Otherwise the backfill moves rows, where it would copy them. */
bool finalized;          /* The operator has said so. */
byte written[KEYS];      /* What applications were last told is stored. */
byte writes, crashes;

/* What the runner saw before its transaction, and loses in a crash. */
bool looked;
mtype seen;
bool unsaved;            /* A chunk whose rows are not committed with its checkpoint. */

hidden byte i;

#define NEW_READS(k) (stage == Waiting || stage == Backfilling && (reversible || (k) >= checkpoint) -> oldTable[k] : newTable[k])

inline check() {
	for (i : 0 .. KEYS - 1) {
		assert(needsNew || oldTable[i] == written[i]);
		assert(unsaved || NEW_READS(i) == written[i]);
		assert(stage != Done || oldTable[i] == 0)
	}
	assert(finalized || !needsNew)
}

/* List.MustWithdraw */
inline withdraw() {
#ifndef NO_WITHDRAWAL
	stage = Waiting; checkpoint = 0; unsaved = false;
#ifndef WITHDRAWAL_KEEPS_TABLES
	for (i : 0 .. KEYS - 1) { newTable[i] = 0 }
#endif
#endif
	skip
}

inline oldWrite(k, value) {
	writes++; written[k] = value;
	withdraw();
	oldTable[k] = value;
	check()
}

/* Stage */
inline newWrite(k, value) {
	writes++; written[k] = value;
	if
	:: stage == Waiting || reversible && (stage == Backfilling || stage == Backfilled) || stage == Backfilling && k >= checkpoint -> oldTable[k] = value
	:: else
	fi;
	if
#ifdef NO_DUAL_WRITE
	:: stage != Waiting && stage != Backfilling -> newTable[k] = value
#else
	:: stage != Waiting -> newTable[k] = value
#endif
	:: else
	fi;
	check()
}

inline copy(k) {
	if
	:: oldTable[k] != 0 -> newTable[k] = oldTable[k]
	:: else
	fi;
	if
	:: !reversible -> oldTable[k] = 0
	:: else
	fi
}

#ifdef STAGE_READ_OUTSIDE_TRANSACTION
#define STAGE (seen == Backfilled -> seen : stage)
#else
#define STAGE stage
#endif

#ifdef CONTRACT_UNASKED
#define FINAL (finalized || reversible)
#else
#define FINAL finalized
#endif

/* Runner.step */
#define DUE (stage != Done && (FINAL || reversible && stage != Backfilled))

/* Migration.advance */
inline advance() {
	if
	:: STAGE == Waiting ->
#ifndef IRREVERSIBLE_UNFENCED
		needsNew = !reversible;
#endif
		stage = Backfilling
	:: STAGE == Backfilling ->
#ifdef CHECKPOINT_FIRST
		unsaved = true;
#else
		copy(checkpoint);
#endif
		checkpoint++;
		stage = (checkpoint == KEYS -> Backfilled : Backfilling)
	:: STAGE == Backfilled && FINAL ->
#ifndef CONTRACT_UNFENCED
		needsNew = true;
#endif
		stage = Contracting; checkpoint = 0
	:: STAGE == Contracting ->
		oldTable[checkpoint] = 0; checkpoint++;
		stage = (checkpoint == KEYS -> Done : Contracting)
	:: else
	fi;
	looked = false; seen = Waiting;
	check()
}

/* Needs.Admit keeps the previous release out. */
#define KEY(k) \
	:: d_step { k < KEYS && writes < WRITES && !needsNew -> oldWrite(k % KEYS, writes + 2) } \
	:: d_step { k < KEYS && writes < WRITES && !needsNew -> oldWrite(k % KEYS, 0) } \
	:: d_step { k < KEYS && writes < WRITES && !unsaved -> newWrite(k % KEYS, writes + 2) } \
	:: d_step { k < KEYS && writes < WRITES && !unsaved -> newWrite(k % KEYS, 0) }

active proctype upgrade() {
	d_step { for (i : 0 .. KEYS - 1) { oldTable[i] = 1; written[i] = 1 }; skip }
	if
	:: reversible = true
	:: reversible = false
	fi;
	do
	KEY(0) KEY(1) KEY(2)
	:: d_step { !looked && !unsaved && DUE -> looked = true; seen = stage }
	:: d_step { looked -> advance() }
	:: d_step { unsaved -> copy(checkpoint - 1); unsaved = false; check() }
	:: d_step { crashes < CRASHES -> crashes++; looked = false; seen = Waiting; unsaved = false; check() }
	:: d_step { !finalized -> finalized = true }
	:: stage == Done -> break
	od
}
