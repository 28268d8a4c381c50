//! Draws numbers from a sequence without `nextval`, which would change what the application's `lastval()` gives.

use std::ops::Range;

use pgrx::pg_sys::{self, Oid};

use super::{catalog, locks, sandbox, spi};

/// Takes `count` numbers, none below `least`, and checks no rights. The sequence must count up by one.
pub fn reserve(sequence: Oid, count: usize, least: i64) -> Range<i64> {
    let owner = catalog::relation(sequence).map_or(Oid::INVALID, |row| row.relowner);
    sandbox::with_rights_of(owner, || {
        // A wait for the sequence's own lock must not keep everyone else waiting behind this process.
        // SAFETY: the call takes the lock that both functions below take, or raises.
        unsafe { pg_sys::LockRelationOid(sequence, pg_sys::RowExclusiveLock as _) };
        locks::taking_turns_at(sequence, || {
            let first = next(sequence, owner).max(least);
            let numbers = first..first.saturating_add(count as i64);
            if count > 0 {
                // SAFETY: the function takes a sequence and a bigint, and raises past the sequence's end.
                unsafe {
                    pgrx::direct_function_call_as_datum(
                        pg_sys::setval_oid,
                        &[Some(sequence.into()), Some((numbers.end - 1).into())],
                    )
                };
            }
            numbers
        })
    })
}

fn next(sequence: Oid, owner: Oid) -> i64 {
    // SAFETY: the function takes a sequence, and gives a bigint once that has been used.
    let last = unsafe { pgrx::direct_function_call::<i64>(pg_sys::pg_sequence_last_value, &[Some(sequence.into())]) };
    let start = || {
        let sql = format!("SELECT last_value FROM {}", catalog::relation_name(sequence).unwrap_or_default());
        sandbox::as_owner(owner, || spi::change(&sql, &[], |row| row.get(0))).pop().unwrap_or(1)
    };
    last.map_or_else(start, |last| last.checked_add(1).expect("the sequence has run out"))
}
