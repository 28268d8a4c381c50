//! Lays a fixed-size table of statements over a slice of atomic words, which are all zero when the table is empty.
//!
//! Counting a known statement takes no lock: it adds to the slot's `PENDING` words. Everything else is guarded by one
//! lock, which a user's statement only ever tries; when it is taken, the sample is dropped and counted. A statement
//! may live in either of two buckets. When both are full, or the arena of samples is, the statement with the least
//! recent time makes room.

use std::num::NonZeroU64;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use crate::arena::{Arena, CHUNK_WORDS};
use crate::record::{Entry, Identity, Microseconds, Sample, Usage};

/// The keys of a bucket fill one cache line.
const WAYS: usize = 8;
const SAMPLES_KEPT: usize = 4;
const SAMPLE_INTERVAL: Microseconds = 10_000_000;
/// The arena has 2 kB for each statement.
const CHUNKS_PER_SLOT: usize = 8;
/// Bounds the work that one statement does to make room.
const MOST_EVICTIONS: usize = 256;
/// A single call decays below this in ten half-lives.
const FORGOTTEN_CALLS: f64 = 0.001;

// These constants are the offsets of the header's words.
const LOCK: usize = 0;
const CHUNKS_IN_USE: usize = 1;
const UNTOUCHED_CHUNK: usize = 2;
const FREE_CHUNK: usize = 3;
const EVICTION_HAND: usize = 4;
const DROPPED: usize = 5;
const EVICTED: usize = 6;
const HEADER_WORDS: usize = 8;

// These constants are the offsets of a slot's words.
/// Five words hold the `Usage` since `FOLDED_AT`, as integers that count `PENDING_UNITS`.
const PENDING: usize = 0;
const NEXT_SAMPLE_AT: usize = 5;
const FOLDED_AT: usize = 6;
const QUERY_ID: usize = 7;
const FINGERPRINT: usize = 8;
const DATABASE_AND_ROLE: usize = 9;
/// `TOTAL` and `RECENT` each hold a `Usage` up to `FOLDED_AT`, as the bits of floats.
const TOTAL: usize = 10;
const RECENT: usize = 15;
/// The samples are arena handles, newest first.
const SAMPLES: usize = 20;
const SLOT_WORDS: usize = SAMPLES + SAMPLES_KEPT;

const PENDING_UNITS: [f64; 5] = [1.0, 1.0, 1e-6, 1.0, 0.01];
/// Keeps a sum of costs inside its word.
const HIGHEST_COST: f64 = 1e13;

#[derive(Clone, Copy)]
pub struct Store<'a> {
    header: &'a [AtomicU64],
    /// Zero marks a free slot.
    keys: &'a [AtomicU64],
    slots: &'a [[AtomicU64; SLOT_WORDS]],
    arena: Arena<'a>,
}

/// A ticket names the slot that a running statement's time is added to.
#[derive(Clone, Copy)]
pub struct Ticket {
    slot: usize,
    key: u64,
}

/// An execution is one stretch of running a plan. A cursor has one for each fetch.
pub struct Execution {
    pub time: Duration,
    pub rows_written: u64,
    /// Only a call's first stretch has a cost.
    pub plan_cost: Option<f64>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Losses {
    /// This many samples could not be taken, found the store busy or had no room.
    pub dropped: u64,
    /// This many statements made room for others.
    pub evicted: u64,
}

struct Locked<'a>(&'a AtomicU64);

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        self.0.store(0, Release);
    }
}

impl<'a> Store<'a> {
    pub fn words_for(statements: usize) -> usize {
        HEADER_WORDS + statements.next_multiple_of(WAYS) * (1 + SLOT_WORDS + CHUNKS_PER_SLOT * CHUNK_WORDS)
    }

    /// `words` has a length given by `words_for`.
    pub fn over(words: &'a [AtomicU64]) -> Self {
        let (header, rest) = words.split_at(HEADER_WORDS);
        let slot_count = rest.len() / (1 + SLOT_WORDS + CHUNKS_PER_SLOT * CHUNK_WORDS);
        let (keys, rest) = rest.split_at(slot_count);
        let (slots, chunks) = rest.split_at(slot_count * SLOT_WORDS);
        let arena = Arena {
            chunks: chunks.as_chunks().0,
            in_use: &header[CHUNKS_IN_USE],
            untouched: &header[UNTOUCHED_CHUNK],
            first_free: &header[FREE_CHUNK],
        };
        Self { header, keys, slots: slots.as_chunks().0, arena }
    }

    /// Counts a call, and asks for a sample if one is due. It never waits. Returns `None`, and drops the call, if the
    /// statement is new and its sample could not be taken or stored.
    #[inline]
    pub fn begin(
        &self,
        identity: Identity,
        now: Microseconds,
        half_life: Duration,
        sample: impl FnOnce() -> Option<Sample>,
    ) -> Option<Ticket> {
        let ticket = self.admit(identity, now, half_life, sample)?;
        self.slots[ticket.slot][PENDING].fetch_add(1, Relaxed);
        Some(ticket)
    }

    #[inline]
    pub fn set_query_id(&self, ticket: Ticket, query_id: NonZeroU64) {
        self.slots[ticket.slot][QUERY_ID].store(query_id.get(), Relaxed);
    }

    /// Counts the entry's total, which another server has seen, as traffic of this moment.
    pub fn absorb(&self, entry: &Entry, now: Microseconds, half_life: Duration) {
        let Some(ticket) = self.admit(entry.identity, now, half_life, || entry.samples.first().cloned()) else {
            return;
        };
        for (field, sum) in entry.total.to_array().into_iter().enumerate() {
            self.slots[ticket.slot][PENDING + field].fetch_add((sum / PENDING_UNITS[field]).round() as u64, Relaxed);
        }
    }

    #[inline]
    fn admit(
        &self,
        identity: Identity,
        now: Microseconds,
        half_life: Duration,
        sample: impl FnOnce() -> Option<Sample>,
    ) -> Option<Ticket> {
        let ticket = self.find(identity);
        let is_due = ticket.is_none_or(|ticket| self.claim_sample(ticket.slot, now));
        if is_due { self.add_sample(identity, now, half_life, sample().as_ref()).or(ticket) } else { ticket }
    }

    #[inline]
    pub fn find(&self, identity: Identity) -> Option<Ticket> {
        let key = key_of(identity);
        let in_bucket = |bucket| ways(bucket).find(|&slot| self.keys[slot].load(Relaxed) == key);
        let [first, second] = self.buckets(key);
        in_bucket(first).or_else(|| in_bucket(second)).map(|slot| Ticket { slot, key })
    }

    #[inline]
    pub fn finish(&self, ticket: Ticket, execution: Execution) {
        if self.keys[ticket.slot].load(Relaxed) != ticket.key {
            return;
        }
        let [_, finished, time, rows, cost, ..] = &self.slots[ticket.slot];
        time.fetch_add(execution.time.as_nanos() as u64, Relaxed);
        if execution.rows_written > 0 {
            rows.fetch_add(execution.rows_written, Relaxed);
        }
        if let Some(plan_cost) = execution.plan_cost {
            finished.fetch_add(1, Relaxed);
            cost.fetch_add((plan_cost.min(HIGHEST_COST) / PENDING_UNITS[4]) as u64, Relaxed);
        }
    }

    /// Returns the statements that `wanted` accepts and that have not decayed away.
    pub fn entries(&self, now: Microseconds, half_life: Duration, wanted: impl Fn(Identity) -> bool) -> Vec<Entry> {
        let read = |slot: usize| {
            let mut bytes = Vec::new();
            let (identity, query_id, total, recent) = {
                let (_locked, handles) = self.lock_with_room(slot, &mut bytes);
                let identity = self.identity(slot)?;
                handles.into_iter().for_each(|handle| self.arena.read(handle, &mut bytes));
                let pending = self.pending(slot, |word| word.load(Relaxed));
                let query_id = NonZeroU64::new(self.slots[slot][QUERY_ID].load(Relaxed));
                (identity, query_id, self.sum(slot, TOTAL, pending, 1.0), self.recent(slot, pending, now, half_life))
            };
            let (mut samples, mut rest) = (Vec::new(), &bytes[..]);
            while !rest.is_empty() {
                let (sample, later) = postcard::take_from_bytes(rest).ok()?;
                samples.push(sample);
                rest = later;
            }
            (recent.calls >= FORGOTTEN_CALLS).then_some(Entry {
                identity,
                total,
                recent,
                as_of: now,
                samples,
                query_id,
            })
        };
        // `wanted` may be slow, so it runs outside the lock, and again in case the slot changed hands meanwhile.
        let slots = (0..self.keys.len()).filter(|&slot| self.identity(slot).is_some_and(&wanted));
        slots.filter_map(read).filter(|entry| wanted(entry.identity)).collect()
    }

    /// Returns each statement's database and a count that moves when a call starts or ends. It takes no lock.
    pub fn activity(&self) -> impl Iterator<Item = (u32, u64)> {
        (0..self.keys.len()).filter_map(|slot| {
            let total = self.sum(slot, TOTAL, self.pending(slot, |word| word.load(Relaxed)), 1.0);
            Some((self.identity(slot)?.database, (total.calls + total.finished) as u64))
        })
    }

    /// Puts back what `entries` gave. A store that has shrunk keeps the heaviest statements.
    pub fn restore(&self, mut entries: Vec<Entry>, half_life: Duration) {
        entries.sort_by(|a, b| a.recent.milliseconds.total_cmp(&b.recent.milliseconds));
        for entry in entries {
            let add = |sample| self.add_sample(entry.identity, entry.as_of, half_life, Some(sample));
            if let Some(ticket) = entry.samples.iter().rev().filter_map(add).reduce(|_, newer| newer) {
                self.put(ticket.slot, TOTAL, entry.total);
                self.put(ticket.slot, RECENT, entry.recent);
            }
        }
    }

    pub fn forget(&self, unwanted: impl Fn(Identity) -> bool) {
        for slot in 0..self.keys.len() {
            if let Some(identity) = self.identity(slot).filter(|&identity| unwanted(identity)) {
                let _locked = self.lock();
                if self.identity(slot) == Some(identity) {
                    self.clear(slot);
                }
            }
        }
    }

    pub fn is_locked(&self) -> bool {
        self.header[LOCK].load(Relaxed) != 0
    }

    pub fn losses(&self) -> Losses {
        Losses { dropped: self.header[DROPPED].load(Relaxed), evicted: self.header[EVICTED].load(Relaxed) }
    }

    /// Of the backends that find a sample due, one gets to take it.
    #[inline]
    fn claim_sample(&self, slot: usize, now: Microseconds) -> bool {
        let next = &self.slots[slot][NEXT_SAMPLE_AT];
        let due = next.load(Relaxed);
        due as i64 <= now && next.compare_exchange(due, (now + SAMPLE_INTERVAL) as u64, Relaxed, Relaxed).is_ok()
    }

    #[cold]
    fn add_sample(
        &self,
        identity: Identity,
        now: Microseconds,
        half_life: Duration,
        sample: Option<&Sample>,
    ) -> Option<Ticket> {
        let store = |bytes: Vec<u8>| {
            let _locked = self.try_lock()?;
            let ticket = self.find(identity).unwrap_or_else(|| self.take_slot(identity, now, half_life));
            self.fold(ticket.slot, now, half_life);
            if self.push_sample(ticket.slot, &bytes, now, half_life) {
                return Some(ticket);
            }
            if self.slots[ticket.slot][SAMPLES].load(Relaxed) == 0 {
                self.clear(ticket.slot);
            }
            None
        };
        let ticket = sample.and_then(|it| postcard::to_stdvec(it).ok()).and_then(store);
        if ticket.is_none() {
            self.header[DROPPED].fetch_add(1, Relaxed);
        }
        ticket
    }

    fn take_slot(&self, identity: Identity, now: Microseconds, half_life: Duration) -> Ticket {
        let key = key_of(identity);
        let [first, second] = self.buckets(key);
        let free = |bucket| ways(bucket).filter(|&slot| self.keys[slot].load(Relaxed) == 0);
        let roomier = if free(second).count() > free(first).count() { second } else { first };
        let slot = free(roomier)
            .next()
            .or_else(|| self.evict_lightest(ways(first).chain(ways(second)), now, half_life))
            .unwrap_or(first * WAYS);
        let words = &self.slots[slot];
        // A statement that was running when the slot was cleared may have added to it since.
        words.iter().for_each(|word| word.store(0, Relaxed));
        words[FINGERPRINT].store(identity.fingerprint, Relaxed);
        words[DATABASE_AND_ROLE].store(database_and_role(identity), Relaxed);
        words[NEXT_SAMPLE_AT].store((now + SAMPLE_INTERVAL) as u64, Relaxed);
        self.keys[slot].store(key, Release);
        Ticket { slot, key }
    }

    fn push_sample(&self, slot: usize, bytes: &[u8], now: Microseconds, half_life: Duration) -> bool {
        let handles = &self.slots[slot][SAMPLES..];
        let held = handles.iter().filter(|handle| handle.load(Relaxed) != 0).count();
        // The last half of the arena is left to statements that have no sample at all.
        let roomy = self.arena.free_bytes() >= bytes.len() + self.arena.capacity() / 2;
        let kept = if roomy { held.min(SAMPLES_KEPT - 1) } else { held.saturating_sub(1) };
        if bytes.len() <= self.arena.capacity() / 8 {
            self.make_room(bytes.len(), slot, now, half_life);
        }
        let Some(newest) = self.arena.write(bytes) else { return false };
        handles[kept..].iter().for_each(|handle| self.arena.free(handle.swap(0, Relaxed)));
        handles[..=kept].iter().fold(newest, |newer, handle| handle.swap(newer, Relaxed));
        if roomy && kept + 1 < SAMPLES_KEPT {
            self.slots[slot][NEXT_SAMPLE_AT].store(now as u64, Relaxed);
        }
        true
    }

    fn make_room(&self, bytes: usize, spared: usize, now: Microseconds, half_life: Duration) {
        let hand = &self.header[EVICTION_HAND];
        for _ in (0..MOST_EVICTIONS).take_while(|_| self.arena.free_bytes() < bytes) {
            let start = hand.load(Relaxed) as usize;
            let round = (start..self.keys.len()).chain(0..start);
            let taken = round.filter(|&slot| slot != spared && self.keys[slot].load(Relaxed) != 0);
            let window = taken.take(4 * WAYS).inspect(|&slot| hand.store(slot as u64, Relaxed));
            self.evict_lightest(window, now, half_life);
        }
    }

    fn evict_lightest(&self, among: impl Iterator<Item = usize>, now: i64, half_life: Duration) -> Option<usize> {
        let weight = |slot| self.recent(slot, self.pending(slot, |word| word.load(Relaxed)), now, half_life);
        let taken = among.filter(|&slot| self.keys[slot].load(Relaxed) != 0);
        let (slot, _) = taken.map(|slot| (slot, weight(slot).milliseconds)).min_by(|a, b| a.1.total_cmp(&b.1))?;
        self.clear(slot);
        self.header[EVICTED].fetch_add(1, Relaxed);
        Some(slot)
    }

    fn clear(&self, slot: usize) {
        self.keys[slot].store(0, Relaxed);
        self.slots[slot][SAMPLES..].iter().for_each(|handle| self.arena.free(handle.swap(0, Relaxed)));
    }

    fn fold(&self, slot: usize, now: Microseconds, half_life: Duration) {
        let pending = self.pending(slot, |word| word.swap(0, Relaxed));
        self.put(slot, TOTAL, self.sum(slot, TOTAL, pending, 1.0));
        self.put(slot, RECENT, self.recent(slot, pending, now, half_life));
        self.slots[slot][FOLDED_AT].fetch_max(now as u64, Relaxed);
    }

    /// Pending calls decay as if made at the last fold, which is at most one sample interval before them.
    fn recent(&self, slot: usize, pending: [f64; 5], now: Microseconds, half_life: Duration) -> Usage {
        let age = (now - self.slots[slot][FOLDED_AT].load(Relaxed) as i64).max(0);
        self.sum(slot, RECENT, pending, (-age as f64 / half_life.as_micros() as f64).exp2())
    }

    fn pending(&self, slot: usize, read: impl Fn(&AtomicU64) -> u64) -> [f64; 5] {
        std::array::from_fn(|field| read(&self.slots[slot][PENDING + field]) as f64 * PENDING_UNITS[field])
    }

    fn sum(&self, slot: usize, start: usize, pending: [f64; 5], scale: f64) -> Usage {
        let folded = |field: usize| f64::from_bits(self.slots[slot][start + field].load(Relaxed));
        Usage::from_array(std::array::from_fn(|field| (folded(field) + pending[field]) * scale))
    }

    fn put(&self, slot: usize, start: usize, usage: Usage) {
        for (word, value) in self.slots[slot][start..].iter().zip(usage.to_array()) {
            word.store(value.to_bits(), Relaxed);
        }
    }

    fn identity(&self, slot: usize) -> Option<Identity> {
        let word = |field: usize| self.slots[slot][field].load(Relaxed);
        (self.keys[slot].load(Acquire) != 0).then(|| Identity {
            fingerprint: word(FINGERPRINT),
            database: (word(DATABASE_AND_ROLE) >> 32) as u32,
            role: word(DATABASE_AND_ROLE) as u32,
        })
    }

    #[inline]
    fn buckets(&self, key: u64) -> [usize; 2] {
        let count = (self.keys.len() / WAYS) as u64;
        [key >> 32, key & 0xffff_ffff].map(|half| ((half * count) >> 32) as usize)
    }

    /// A few spins outlast most holders and cost less than the sample did to build.
    fn try_lock(&self) -> Option<Locked<'a>> {
        let lock = &self.header[LOCK];
        for _ in 0..100 {
            if lock.load(Relaxed) == 0 && lock.swap(1, Acquire) == 0 {
                return Some(Locked(lock));
            }
            std::hint::spin_loop();
        }
        None
    }

    /// Takes the lock and returns the handles of the slot's samples, which then fit in `bytes` without an allocation.
    fn lock_with_room(&self, slot: usize, bytes: &mut Vec<u8>) -> (Locked<'a>, [u64; SAMPLES_KEPT]) {
        loop {
            let locked = self.lock();
            let handles = std::array::from_fn(|place| self.slots[slot][SAMPLES + place].load(Relaxed));
            if bytes.capacity() >= Arena::room_to_read(&handles) {
                return (locked, handles);
            }
            drop(locked);
            bytes.reserve(Arena::room_to_read(&handles));
        }
    }

    /// A holder runs only the code in this file and allocates nothing, so it cannot fail or block with the lock held.
    fn lock(&self) -> Locked<'a> {
        loop {
            match self.try_lock() {
                Some(locked) => return locked,
                None => std::thread::sleep(Duration::from_micros(50)),
            }
        }
    }
}

#[inline]
fn ways(bucket: usize) -> std::ops::Range<usize> {
    bucket * WAYS..(bucket + 1) * WAYS
}

#[inline]
fn key_of(identity: Identity) -> u64 {
    const ODD: u128 = 0x9e37_79b9_7f4a_7c15;
    let scramble = |value: u64| {
        let product = u128::from(value) * ODD;
        (product >> 64) as u64 ^ product as u64
    };
    scramble(scramble(identity.fingerprint) ^ database_and_role(identity)) | 1
}

#[inline]
fn database_and_role(identity: Identity) -> u64 {
    u64::from(identity.database) << 32 | u64::from(identity.role)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_busy_store_drops_new_statements_and_still_counts_known_ones() {
        let words: Vec<_> = (0..Store::words_for(16)).map(|_| AtomicU64::new(0)).collect();
        let store = Store::over(&words);
        let day = Duration::from_secs(86_400);
        let call = |fingerprint| {
            store.begin(Identity { fingerprint, database: 1, role: 1 }, 0, day, || Some(Sample::default()))
        };
        call(1);
        let locked = store.lock();
        assert!(call(1).is_some());
        assert!(call(2).is_none());
        drop(locked);
        assert_eq!(store.losses().dropped, 2);
        let entries = store.entries(0, day, |_| true);
        assert_eq!(entries.iter().map(|entry| entry.total.calls).collect::<Vec<_>>(), [2.0]);
    }
}
