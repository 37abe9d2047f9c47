/*
 * One key at two writers and a reader, under every order of puts, deletes,
 * re-creations and shipments, and one restore. A replica is stale for as long
 * as the search ships it nothing. It holds P4, and the convergence of P5.
 *
 * An entry is a byte that orders as conflict.Rank does. Values are left out, as
 * they only break ties. Digests are left out too, so the feed has to be right
 * by itself. The names in comments are those of the code that each rule follows.
 */

#define REPLICAS 3
#define WRITERS  2
#ifdef DEEP
#define WRITES   4
#define RESTORABLE(r) (r != 1) /* The two writers are alike. */
#else
#define WRITES   3
#define RESTORABLE(r) (r == 0)
#endif

#define ENTRY(generation, deleted, version, origin) ((generation) * 64 + (deleted) * 32 + (version) * 4 + (origin))
#define GENERATION(e) ((e) / 64)
#define DELETED(e)    ((e) / 32 % 2 == 1)
#define VERSION(e)    ((e) / 4 % 8)
#define ORIGIN(e)     ((e) % 4) /* a replica's index + 1 */
#define MAX(a, b)     ((a) > (b) -> (a) : (b))
#define MIN(a, b)     ((a) < (b) -> (a) : (b))

/* Entry.Tombstone: a later life proves that the one before it ended. */
#define TOMBSTONE(e) (DELETED(e) -> (e) : (GENERATION(e) > 1 -> ENTRY(GENERATION(e) - 1, 1, 0, 0) : 0))

#ifdef VALUE_BEATS_TOMBSTONE
#define BEATS(a, b) (((a) ^ 32) > ((b) ^ 32) && (a) != 0)
#else
#define BEATS(a, b) ((a) > (b))
#endif

typedef Store {
	byte entry;
	byte current  /* the members in whose feed the cursor is past the key, as a set */
}

Store store[REPLICAS], backup;
byte ledger[REPLICAS];
byte awaited[REPLICAS];  /* the members that a recovery waits for, as a set */

byte writes;
byte restoring;          /* the replica that was backed up + 1 */
bool restored;

/* The highest entry and tombstone that each replica has shown or acknowledged. */
byte shown[REPLICAS], buried[REPLICAS];

hidden byte i, arriving, best, tombstone;

/* collection.read: nothing leaves a replica before its ledger has the deletion. */
#define LEDGER_BEHIND(r) (TOMBSTONE(store[r].entry) > ledger[r])
#ifdef ANSWER_BEFORE_LEDGER
#define ANSWERS(r) true
#else
#define ANSWERS(r) (!LEDGER_BEHIND(r))
#endif

/* plan.sends and plan.takes: a reader passes on only what the member sealed. */
#define SENDS(from, to) ((from) < WRITERS || ORIGIN(store[from].entry) == (to) + 1)

#define HAS(set, r) (((set) & (1 << (r))) != 0)

/* A change, or a new epoch, leaves every cursor in that feed behind. */
inline outdate(feed) {
	for (i : 0 .. REPLICAS - 1) { store[i].current = store[i].current & ~(1 << (feed)) }
	backup.current = backup.current & ~(1 << (feed))
}

/* Rules.Join */
inline join(at) {
	if
	:: BEATS(arriving, store[at].entry) -> store[at].entry = arriving; outdate(at)
	:: else
	fi
}

/* An application reads every replica after every step. */
inline check() {
	for (i : 0 .. REPLICAS - 1) {
		if
		:: ANSWERS(i) && awaited[i] == 0 ->
			/* No deleted life comes back, and no version goes down. */
			assert(DELETED(store[i].entry) || GENERATION(store[i].entry) > GENERATION(buried[i]) || buried[i] == 0);
			assert(store[i].entry >= shown[i]);
			shown[i] = store[i].entry
		:: else
		fi;
		if
		:: ANSWERS(i) -> tombstone = TOMBSTONE(store[i].entry); buried[i] = MAX(buried[i], tombstone)
		:: else
		fi
	}
	skip /* A d_step may not end in a loop. */
}

/* Rules.Apply, under tombstone-wins with allow_recreate. A recovery takes only deletes. */
#define MAY_PUT(r)    (writes < WRITES && awaited[r] == 0)
#define MAY_DELETE(r) (writes < WRITES && !DELETED(store[r].entry))

inline write(r, deleted) {
	writes++;
	best = store[r].entry;
	if
	:: DELETED(best) || best == 0 -> arriving = ENTRY(GENERATION(best) + 1, deleted, 1, r + 1)
	:: else -> arriving = ENTRY(GENERATION(best), deleted, VERSION(best) + 1, r + 1)
	fi;
	join(r);
	check()
}

/* contact.resume, shipper.stream and contact.take. */
#define MAY_SHIP(from, to) (ANSWERS(from) && (!HAS(store[to].current, from) || HAS(awaited[to], from)))

inline ship(from, to) {
	/*
	 * The one limit. A reader gives back only a writer's own entry. If a writer that
	 * the recovery has already heard replaces it there first, it counts as lost.
	 */
	best = ORIGIN(store[to].entry);
	if
	:: to >= WRITERS && best != 0 && HAS(awaited[best - 1], to) && !HAS(awaited[best - 1], from) && store[from].entry > store[to].entry ->
		best--; tombstone = TOMBSTONE(store[best].entry);
		shown[best] = MIN(shown[best], store[best].entry); buried[best] = MIN(buried[best], tombstone)
	:: else
	fi;
	if
	:: !HAS(store[to].current, from) && SENDS(from, to) -> arriving = store[from].entry; join(to)
	:: else
	fi;
	store[to].current = store[to].current | (1 << from);
	awaited[to] = awaited[to] & ~(1 << from);
	check()
}

inline copyStore(to, from) { to.entry = from.entry; to.current = from.current }

inline restore(r, ledgerSurvives) {
	restored = true;
	/* What no member can give back went with the disk, but for what the ledger holds. */
	best = backup.entry;
	for (i : 0 .. REPLICAS - 1) {
		if
		:: i != r && SENDS(i, r) -> best = MAX(best, store[i].entry)
		:: else
		fi
	}
	shown[r] = MIN(shown[r], best);
	if
	:: !ledgerSurvives -> ledger[r] = 0; tombstone = TOMBSTONE(best); buried[r] = MIN(buried[r], tombstone)
	:: else
	fi;

	copyStore(store[r], backup);
	backup.entry = 0; backup.current = 0; /* States that differ only in these are alike from here on. */
	outdate(r);
#ifndef NO_LEDGER_REPLAY
	arriving = ledger[r]; join(r); /* tombstones.Open */
#endif
#ifndef NO_RECOVERY
	awaited[r] = (1 << REPLICAS) - 1 - (1 << (r));
#endif
	check()
}

#define WRITER(r) \
	:: d_step { MAY_PUT(r) -> write(r, 0) } \
	:: d_step { MAY_DELETE(r) -> write(r, 1) }

/* Ledger.follow, and a backup. */
#define REPLICA(r) \
	:: d_step { LEDGER_BEHIND(r) -> ledger[r] = TOMBSTONE(store[r].entry); check() } \
	:: d_step { RESTORABLE(r) && restoring == 0 -> restoring = r + 1; copyStore(backup, store[r]) }

#define LINK(a, b) \
	:: d_step { MAY_SHIP(a, b) -> ship(a, b) } \
	:: d_step { MAY_SHIP(b, a) -> ship(b, a) }

#define SETTLED(a, b) (!LEDGER_BEHIND(a) && !LEDGER_BEHIND(b) && !MAY_SHIP(a, b) && !MAY_SHIP(b, a))

active proctype federation() {
	do
	WRITER(0) WRITER(1)
	REPLICA(0) REPLICA(1) REPLICA(2)
	LINK(0, 1) LINK(0, 2) LINK(1, 2)
	:: d_step { restoring != 0 && !restored -> restore(restoring - 1, true) }
	:: d_step { restoring != 0 && !restored -> restore(restoring - 1, false) }
	:: SETTLED(0, 1) && SETTLED(0, 2) && SETTLED(1, 2) -> break
	od;
	assert(store[0].entry == store[1].entry && store[1].entry == store[2].entry)
}
