/*
 * One lane from an outbox to a mailbox, under every order of retries, power
 * cuts and rollbacks. It holds P1 and P2.
 *
 * A run is one message. Messages are 1 to MESSAGES in the order of sending, and
 * since tags rise with time, a message is also its own tag. The names in
 * comments are those of the code that each rule follows.
 */

#define MESSAGES 3
#define REFUSED  2 /* the message that the receiver never takes */
#ifdef DEEP
#define FAULTS   3
#else
#define FAULTS   2
#endif
#define WINDOW   2
#define EPOCHS   (FAULTS + 1) /* A fault begins one at most. */

#define BIT(n)      (1 << (n))
#define HAS(set, n) (((set) & BIT(n)) != 0)
#define CMP(a, b)   ((a) > (b) -> 1 : ((a) < (b) -> -1 : 0))

mtype = { complete, busy, gap, fork }

typedef Outbox {
	byte given;                 /* the last number */
	byte message[MESSAGES + 1]; /* by number */
	byte epoch[MESSAGES + 1];
	byte held                   /* a set of numbers */
}

typedef Inbox {
	byte number[EPOCHS];        /* the cursor, for each of the sender's epochs */
	byte tag[EPOCHS];
	byte refusals[EPOCHS];      /* a set of numbers */
	byte mailbox, judged        /* sets of messages; the second is only for the checks */
}

inline copyOutbox(to, from) {
	to.given = from.given; to.held = from.held;
	for (i : 1 .. MESSAGES) { to.message[i] = from.message[i]; to.epoch[i] = from.epoch[i] }
}

inline copyInbox(to, from) {
	to.mailbox = from.mailbox; to.judged = from.judged;
	for (i : 0 .. EPOCHS - 1) { to.number[i] = from.number[i]; to.tag[i] = from.tag[i]; to.refusals[i] = from.refusals[i] }
}

/* The sender. Only removals wait for a later sync, so only held has two states. */
Outbox outbox, oldOutbox;
byte heldOnDisk, epoch, oldEpoch, epochsUsed;

/* The receiver. */
Inbox inbox, inboxOnDisk, oldInbox;
bool unsynced;

/* The link, and its schedule: the last number shipped, or 0 for the floor. */
chan batches = [WINDOW] of { byte, byte, byte, byte };        /* number, epoch, message, predecessor's number */
chan acks = [WINDOW] of { mtype, byte, bool, byte, byte };    /* outcome, number, refused, cursor's number and tag */
byte after;
bool rewinding;

/* What the run is like. Each has one kind of rollback. */
mtype:rollback = { senderRestored, senderReverted, receiverRestored }
mtype:rollback kind;
byte faults, sent;
bool copied;

/* What the applications have been told, as sets of messages. */
byte delivered, dead;
byte lostWithDisk;

hidden byte i, n, e, m, predecessor, cursorNumber, cursorTag, refused, taken, outcome, queued;

inline breakLink() {
	do
	:: batches ? _, _, _, _
	:: acks ? _, _, _, _, _
	:: empty(batches) && empty(acks) -> break
	od;
	after = 0; rewinding = false
}

inline newEpoch() { epochsUsed++; epoch = epochsUsed }

inline restartSender() {
#ifndef REUSED_EPOCH
	newEpoch();
#endif
	breakLink()
}

inline findQueued() {
	queued = 0;
	for (i : 1 .. MESSAGES) { queued = queued | (HAS(outbox.held, i) -> BIT(outbox.message[i]) : 0) }
}

/* Store.Append */
inline send() {
	sent++; outbox.given++;
	outbox.message[outbox.given] = sent; outbox.epoch[outbox.given] = epoch;
	outbox.held = outbox.held | BIT(outbox.given);
	heldOnDisk = outbox.held
}

/* Store.Read and schedule.read */
inline ship() {
	n = after + 1;
	do
	:: !HAS(outbox.held, n) -> n++
	:: else -> break
	od;
	batches ! n, outbox.epoch[n], outbox.message[n], after;
	after = n
}

/* Run.Follow and Run.Admit. The verdict is held back until the sync. */
inline receive(noRoom) {
	batches ? n, e, m, predecessor;
	outcome = complete; refused = false;
#ifdef NO_CURSOR
	taken = false;
#else
	taken = inbox.number[e] >= n;
#endif
	if
#ifndef NO_TAGS
	:: taken && m != inbox.tag[e] && CMP(m, inbox.tag[e]) != CMP(n, inbox.number[e]) -> outcome = fork
#endif
	:: !taken && predecessor != 0 && (inbox.number[outbox.epoch[predecessor]] != predecessor ||
		inbox.tag[outbox.epoch[predecessor]] != outbox.message[predecessor]) -> outcome = gap
	:: else ->
		if
		:: taken ->
#ifndef REFUSAL_FORGOTTEN
			refused = HAS(inbox.refusals[e], n);
#endif
			skip
		:: !taken && m != REFUSED && noRoom -> outcome = busy
		:: else -> admit()
		fi
	fi;
	acks ! outcome, n, refused, inbox.number[e], inbox.tag[e]
}

/*
 * Ids are forgotten at once, so that cursors alone stand against a repeat. A
 * queue that was renumbered is the exception: that rests on dedup_window.
 */
inline admit() {
	if
	:: m == REFUSED -> refused = true; inbox.refusals[e] = inbox.refusals[e] | BIT(n)
	:: m != REFUSED && kind == senderReverted && HAS(inbox.mailbox, m)
	:: else ->
		/* Once, and in order. One that a rollback lost may yet come late. */
		assert(!HAS(inbox.mailbox, m) && (inbox.mailbox < BIT(m) || HAS(lostWithDisk, m)));
		inbox.mailbox = inbox.mailbox | BIT(m)
	fi;
	inbox.number[e] = n; inbox.tag[e] = m; inbox.judged = inbox.judged | BIT(m); unsynced = true
}

/* Store.Settle, Store.forked and schedule.answered */
inline settle() {
	acks ? outcome, n, refused, cursorNumber, cursorTag;
	e = outbox.epoch[n]; m = outbox.message[n];
	if
#ifndef NO_TAGS
	:: outcome == fork || (outcome == complete && cursorTag != m && (cursorNumber > outbox.given -> e == epoch :
		(outbox.epoch[cursorNumber] == e && outbox.message[cursorNumber] != cursorTag))) ->
		newEpoch();
		for (i : 1 .. outbox.given) { outbox.epoch[i] = epoch }
		heldOnDisk = outbox.held;
		breakLink()
#endif
	:: else ->
		if
		:: outcome == complete ->
			outbox.held = outbox.held & ~BIT(n);
			if
			:: refused -> dead = dead | BIT(m)
			:: else -> delivered = delivered | BIT(m)
			fi
		:: else -> rewinding = true
		fi;
		if
		:: rewinding && len(batches) + len(acks) == 0 -> rewinding = false; after = 0
		:: else
		fi
	fi
}

inline rollBack() {
	if
	:: kind == receiverRestored ->
		/* These are in doubt: all that it has taken or refused since the copy. */
		lostWithDisk = lostWithDisk | (inboxOnDisk.judged & ~oldInbox.judged);
		copyInbox(inbox, oldInbox); copyInbox(inboxOnDisk, oldInbox); unsynced = false;
		breakLink()
	:: else ->
		findQueued(); lostWithDisk = lostWithDisk | queued;
		copyOutbox(outbox, oldOutbox); heldOnDisk = outbox.held;
		findQueued(); lostWithDisk = lostWithDisk & ~queued;
		if
		:: kind == senderReverted -> epoch = oldEpoch; breakLink()
		:: else -> restartSender()
		fi
	fi
}

/* What Trace says is true, and every accepted message is somewhere. */
inline check() {
	findQueued();
	assert((delivered & ~inboxOnDisk.mailbox & (kind == receiverRestored -> ~lostWithDisk : 255)) == 0);
	assert((dead & inbox.mailbox) == 0);
	assert((queued | delivered | dead | lostWithDisk) == BIT(sent + 1) - 2)
}

#ifdef ACK_BEFORE_SYNC
#define mayAck true
#else
#define mayAck (!unsynced)
#endif

active proctype federation() {
	if :: kind = senderRestored :: kind = senderReverted :: kind = receiverRestored fi;
	do
	:: d_step { sent < MESSAGES -> send(); check() }
	:: d_step { !rewinding && outbox.held >= BIT(after + 1) && len(batches) + len(acks) < WINDOW -> ship() }
	:: d_step { len(batches) > 0 -> receive(false); check() }
	:: d_step { unsynced -> copyInbox(inboxOnDisk, inbox); unsynced = false }
	:: d_step { len(acks) > 0 && mayAck -> settle(); check() }
	:: d_step { heldOnDisk != outbox.held -> heldOnDisk = outbox.held }

	:: d_step { faults < FAULTS && len(batches) > 0 -> faults++; receive(true) }
	:: d_step { faults < FAULTS && len(batches) + len(acks) > 0 -> faults++; breakLink() }
	:: d_step { faults < FAULTS -> faults++; outbox.held = heldOnDisk; restartSender(); check() }
	:: d_step { faults < FAULTS && unsynced -> faults++; copyInbox(inbox, inboxOnDisk); unsynced = false; breakLink(); check() }
	:: d_step {
		faults < FAULTS && !copied -> copied = true;
		if
		:: kind == receiverRestored -> copyInbox(oldInbox, inboxOnDisk)
		:: else -> copyOutbox(oldOutbox, outbox); oldOutbox.held = heldOnDisk; oldEpoch = epoch
		fi
	}
	:: d_step { faults < FAULTS && copied -> faults++; rollBack(); check() }

	/* The queue drains: no run stops short of this, and none goes round for ever. */
	:: sent == MESSAGES && outbox.held == 0 -> break
	od
}
