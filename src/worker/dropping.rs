//! Drops an index in three steps, each as soon as it can harm no one: it is made invalid, made dead, and removed.
//!
//! The last step takes a lock that every standby replays, which cancels whoever has the index open there. And a dump
//! that has seen an index fails to restore if the index goes before the dump has asked for its definition.

use std::time::{Duration, Instant};

use pgrx::pg_sys::Oid;

use super::obstacles;
use super::owned::{self, Owned};
use crate::fleet::standbys::{self, StandbyPoll};
use crate::pg::locks::{self, SessionLock};
use crate::pg::sandbox::PgResult;
use crate::pg::types::Timestamp;
use crate::pg::{self, index, process, spi, text, transaction};

/// Most snapshots end within this time, which spares the drop another cycle.
const BRIEF_WAIT: Duration = Duration::from_secs(1);

pub enum DropProgress {
    /// Someone has the index's table locked, and nothing was done.
    Blocked,
    /// The index is no longer the worker's, or something has come to rely on it.
    Spared,
    OutOfUse(Delay),
    Gone,
}

pub struct Delay {
    /// The text completes "waiting for ...".
    pub what: String,
    /// This is set if the delay lasts until someone acts.
    pub is_open_ended: bool,
}

impl Delay {
    fn until(what: impl Into<String>) -> Option<Self> {
        Some(Self { what: what.into(), is_open_ended: false })
    }
}

/// Takes the steps that are possible now. It waits for the transactions that have the table open, but only until they
/// are `old`. `poll` is filled when it is first needed.
pub fn advance(index: &Owned, old: Duration, poll: &mut Option<StandbyPoll>) -> PgResult<DropProgress> {
    let Some(_locks) = SessionLock::against_changes(index.table).zip(SessionLock::against_changes(index.oid)) else {
        return Ok(DropProgress::Blocked);
    };
    let Some(index) = transaction::run(|| owned::find(index.oid)).filter(|it| !it.is_relied_on) else {
        return Ok(DropProgress::Spared);
    };
    if index.is_valid {
        transaction::run(|| index::invalidate(index.table, index.oid));
    }
    if index.is_live && !transaction::run(standbys::sender_ages).is_empty() {
        transaction::run(|| index::wake_standbys(index.oid));
    }
    process::limit_lock_waits(old);
    let began = Timestamp(pg::clock());
    if index.is_live {
        if let Some(delay) = transaction::run(|| scanners(&index, old)) {
            return Ok(DropProgress::OutOfUse(delay));
        }
        transaction::run(|| locks::await_users_of(index.table));
        transaction::run(|| index::set_dead(index.table, index.oid));
        *poll = None;
    }
    let delay = match on_this_server(&index, old, began) {
        None => on_standbys(
            index.oid,
            match poll {
                Some(poll) => poll,
                None => poll.insert(standbys::poll()?),
            },
        ),
        delay => delay,
    };
    if let Some(delay) = delay {
        return Ok(DropProgress::OutOfUse(delay));
    }
    transaction::run_alone(&format!("DROP INDEX CONCURRENTLY {}", index.name)).map(|()| DropProgress::Gone)
}

/// Returns a delay if someone may still be reading the index, and would miss rows once it is no longer maintained.
fn scanners(index: &Owned, old: Duration) -> Option<Delay> {
    let feedback =
        "SELECT FROM pg_index i, pg_stat_replication r LEFT JOIN pg_replication_slots s ON s.active_pid = r.pid
                    WHERE i.indexrelid = $1 AND age(coalesce(r.backend_xmin, s.xmin)) >= age(i.xmin)
                      AND s.slot_type IS DISTINCT FROM 'logical'";
    if obstacles::is_held_by_old_transaction(index.table, old) {
        Delay::until("an old transaction to end")
    } else if !spi::map(feedback, &[&index.oid], |_| ()).is_empty() {
        Delay::until("a query on a standby to end")
    } else {
        None
    }
}

fn on_this_server(index: &Owned, old: Duration, began: Timestamp) -> Option<Delay> {
    let sql = format!("SELECT {} FROM pg_index i WHERE indexrelid = $2", index::IS_EXPECTED);
    let deadline = Instant::now() + BRIEF_WAIT;
    while transaction::run(|| spi::single(&sql, &[&began, &index.oid])).unwrap_or(false) {
        if Instant::now() > deadline {
            return Delay::until("a dump or another old snapshot to end");
        }
        process::wait(BRIEF_WAIT / 50);
    }
    let is_held = transaction::run(|| obstacles::is_held_by_old_transaction(index.table, old));
    if is_held { Delay::until("an old transaction to end") } else { None }
}

fn on_standbys(index: Oid, poll: &StandbyPoll) -> Option<Delay> {
    let holder = poll.reports.iter().find(|(_, report)| !report.released.contains(&index.to_u32())).map(|it| &it.0);
    if let Some(name) = holder.or(poll.silent.as_ref().map(|it| &it.0)) {
        Delay::until(transaction::run(|| format!("standby {} to let go", text::quote_identifier(name))))
    } else if poll.has_unnamed {
        // Feedback tells of snapshots, but not of a transaction that idles between statements with its locks.
        Some(Delay { what: "every standby to be named with stis_add_standby()".into(), is_open_ended: true })
    } else {
        None
    }
}
