//! Finds what a build must wait for. Each answer completes "waiting for ...". The checks need a transaction.

use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use pgrx::pg_sys::Oid;

use super::tuner::Tuner;
use crate::pg::locks::SessionLock;
use crate::pg::{self, catalog, process, spi};
use crate::settings;

/// A transaction is old, and a standby lags, after three naptimes within these limits.
const OLD: [Duration; 2] = [Duration::from_secs(3), Duration::from_secs(60)];
/// A build needs this many times the index's size, for the index, its sort and its WAL.
const SPACE_FOR_A_BUILD: u64 = 3;
/// The lesser of the disk's size divided by this and `RESERVED_BYTES` stays free.
const RESERVED_SHARE: u64 = 20;
const RESERVED_BYTES: u64 = 10 << 30;

impl Tuner {
    /// Returns what any build must wait for. If there is nothing, this tuner is now the one that may build.
    pub fn obstacle(&mut self, is_requested: bool) -> Option<String> {
        let left = if is_requested { None } else { time_in_window() };
        if left == Some(Duration::ZERO) {
            return Some("stis.window to open".into());
        }
        if let Some(obstacle) = self.old_transaction().or_else(lagging_standby) {
            return Some(obstacle);
        }
        let builder = self.shared.builder.compare_exchange(0, process::own_pid(), SeqCst, SeqCst);
        if builder.is_err_and(|pid| pid != process::own_pid()) {
            return Some("a build in another database to end".into());
        }
        self.slot.deadline.store(left.map_or(0, |left| pg::clock() + left.as_micros() as i64), SeqCst);
        None
    }

    /// A build waits for every snapshot older than itself. Where long transactions overlap without end, only those
    /// from before the first wait count.
    fn old_transaction(&mut self) -> Option<String> {
        let waited = self.state.blocked_since.map_or(0, |since| (pg::clock() - since).max(0));
        let sql = "
            SELECT 'the old transaction of process ' || pid || ' to end' FROM pg_stat_activity
            WHERE datname = current_database() AND backend_type NOT IN ('autovacuum worker', 'stis tuner')
              AND (backend_xmin IS NOT NULL OR backend_xid IS NOT NULL) AND xact_start < now() - $1
            UNION ALL
            SELECT 'a prepared transaction to end' FROM pg_prepared_xacts
            WHERE database = current_database() AND prepared < now() - $1";
        let obstacle = spi::single(sql, &[&self.old_age().max(Duration::from_micros(waited as u64))])?;
        self.state.blocked_since.get_or_insert(pg::clock());
        Some(obstacle)
    }

    /// Returns the age at which a transaction counts as old. The caller need not be in a transaction.
    pub fn old_age(&self) -> Duration {
        let times = self.state.tracker.expected().filter_map(|(_, stats)| stats.recent.ms_per_call());
        old().max(3 * Duration::from_secs_f64(times.fold(0.0, f64::max) / 1000.0))
    }
}

pub fn is_held_by_old_transaction(table: Oid, age: Duration) -> bool {
    let sql = "SELECT true FROM pg_locks l LEFT JOIN pg_stat_activity a USING (pid)
               WHERE l.relation = $1 AND l.database = $2 AND (l.pid IS NULL OR a.xact_start < now() - $3)";
    spi::single(sql, &[&table, &pg::current_database(), &age]).unwrap_or(false)
}

pub fn old() -> Duration {
    (settings::naptime() * 3).clamp(OLD[0], OLD[1])
}

/// Returns the time until `stis.window` closes: zero while it is closed, and `None` if it never closes.
pub fn time_in_window() -> Option<Duration> {
    let sql = "SELECT (extract(isodow FROM now) - 1) * 86400 + extract(epoch FROM now::time)::float8 FROM clock_timestamp() now";
    let second = spi::single::<f64>(sql, &[]).unwrap_or_default() as u64;
    let minutes = settings::window().minutes_left(second as usize / 60)?;
    Some(Duration::from_secs((minutes as u64 * 60).saturating_sub(second % 60)))
}

fn lagging_standby() -> Option<String> {
    let sql = "SELECT format('standby %I to catch up', application_name) FROM pg_stat_replication
               WHERE replay_lsn < pg_current_wal_flush_lsn() AND replay_lag > $1";
    spi::single(sql, &[&old()])
}

/// Returns the lock to build under, or what stands in the way of this one build.
pub fn before_build(table: Oid, bytes: u64, milliseconds: f64, is_requested: bool) -> Result<SessionLock, String> {
    let name = catalog::relation_name(table).unwrap_or_default();
    if !is_requested && time_in_window().is_some_and(|left| left.as_secs_f64() * 1000.0 < milliseconds) {
        return Err(format!("enough time in stis.window for a build on {name}"));
    }
    let file: Option<String> = spi::single("SELECT pg_relation_filepath($1)", &[&table]);
    if !file.iter().map(String::as_str).chain(["base", "pg_wal"]).all(|path| has_room(path, bytes)) {
        return Err(format!("disk space for a build on {name}"));
    }
    SessionLock::against_changes(table).ok_or_else(|| format!("a lock on {name}"))
}

fn has_room(path: &str, index_bytes: u64) -> bool {
    nix::sys::statvfs::statvfs(path).is_ok_and(|disk| {
        let [all, free] = [disk.blocks(), disk.blocks_available()].map(|blocks| blocks * disk.fragment_size());
        free >= SPACE_FOR_A_BUILD * index_bytes + RESERVED_BYTES.min(all / RESERVED_SHARE)
    })
}
