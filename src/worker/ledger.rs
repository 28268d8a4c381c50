//! `stis_ledger` holds what the worker means to do with each index, and `stis_log` holds what it has done. Everything
//! here needs a transaction and neutral settings.

use std::time::Duration;

use itertools::Itertools;
use pgrx::pg_sys::Oid;
use tuning::StatementId;

use super::owned;
use crate::pg::report::Message;
use crate::pg::types::ToSql;
use crate::pg::{catalog, spi, store};
use crate::settings;

const HISTORY_ROWS: u32 = 10_000;
const DAYS_OF_USE: u32 = 35;
/// Once the penalties against a leading key add up to this, no index that starts with that key is tried. The ledger
/// keeps the penalty in its column `strikes`, and the leading key in `lead`.
pub const BLOCKING_PENALTY: i32 = 2;

/// Hashes the shape of a table `t`. The hash differs after a change of a column's type or of the tablespace, and in a
/// restored copy.
const SHAPE: &str = "
    (SELECT md5(concat(t.oid, array_agg((atttypid, atttypmod, attcollation) ORDER BY attnum), nullif(t.reltablespace, 0)))
     FROM pg_attribute WHERE attrelid = t.oid AND attnum > 0)";

/// Both are in a schema of their own, which a database's owner cannot rename to put other tables in their place.
const LEDGER: &str = "stis_internal.stis_ledger";
const LOG: &str = "stis_internal.stis_log";

pub struct Ledger {
    pub table: catalog::OwnTable,
}

/// An index goes through these in order, unless it is kept.
#[derive(Clone, Copy, PartialEq, strum::IntoStaticStr, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
pub enum IndexState {
    Building,
    Trial,
    Active,
    Dropping,
    Kept,
    Gone,
}

/// These are the values of `stis_history.action`.
#[derive(Clone, Copy, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Action {
    Start,
    Create,
    Abandon,
    Verify,
    Revert,
    Drop,
    Keep,
    Lose,
    Adopt,
    Advise,
}

/// This becomes a row of the history.
#[derive(Clone)]
pub struct Decision {
    pub action: Action,
    pub reason: String,
    pub statements: Vec<StatementId>,
    /// The times are those of one call, before and after.
    pub milliseconds: Option<(f64, f64)>,
}

/// Holds the speed-up of the statements that use an index, and the milliseconds that the index saves in an hour.
#[derive(Clone, Copy)]
pub struct Gain(pub f64, pub f64);

pub struct Intent<'a> {
    pub name: &'a str,
    pub table: Oid,
    /// Statements name this table, which may be a parent of `table`.
    pub family: Oid,
    pub definition: &'a str,
    /// Penalties count against this key: see `Blocklist`.
    pub leading_key: Option<&'a str>,
    pub gain: Option<Gain>,
}

pub struct LedgerRow {
    pub name: String,
    pub state: IndexState,
    pub is_own: bool,
    pub exists: bool,
    /// This is set if the index's table is still there, with the same columns.
    pub has_same_table: bool,
    pub predicted_ms_per_hour: f64,
}

/// Lists what is not to be tried again yet. Each entry starts with its table's name.
#[derive(Default, Hash)]
pub struct Blocklist {
    /// The builds of these definitions failed or gave way.
    back_offs: Vec<(String, String)>,
    definitions: Vec<(String, String)>,
    leading_keys: Vec<(String, String)>,
}

impl Decision {
    pub fn new(action: Action, reason: impl Into<String>) -> Self {
        Self { action, reason: reason.into(), statements: Vec::new(), milliseconds: None }
    }

    /// Hands `run` the columns of `DECIDED` as `$1` to `$5`, followed by `others`.
    fn as_arguments<T>(&self, others: &[&dyn ToSql], run: impl FnOnce(&[&dyn ToSql]) -> T) -> T {
        const MOST_STATEMENTS: usize = 20;
        let statements = self.statements.iter().map(|id| id.0 as i64).unique().take(MOST_STATEMENTS).collect_vec();
        let (action, (before, after)) = (<&str>::from(self.action), self.milliseconds.unzip());
        let own: [&dyn ToSql; 5] = [&action, &self.reason, &statements, &finite(before), &finite(after)];
        run(&[&own, others].concat())
    }
}

const DECIDED: &str = "action, reason, statement_ids, ms_before, ms_after";

fn finite(value: Option<f64>) -> Option<f64> {
    value.filter(|it| it.is_finite())
}

impl Ledger {
    /// Returns `None` where the extension is not installed.
    pub fn find() -> Option<Self> {
        catalog::own_table("stis_ledger").map(|table| Self { table })
    }

    fn query<T>(&self, sql: &str, arguments: &[&dyn ToSql], mut read: impl FnMut(spi::Row) -> T) -> Vec<T> {
        self.table.hold();
        store::until_none_is_missed(|| spi::change(sql, arguments, &mut read))
    }

    fn run(&self, sql: &str, arguments: &[&dyn ToSql]) {
        self.query(sql, arguments, |_| ());
    }

    /// Returns the rows whose indexes may exist.
    pub fn rows(&self) -> Vec<LedgerRow> {
        let sql = format!(
            "SELECT l.index_name, l.state, own.oid IS NOT NULL, to_regclass(l.index_name) IS NOT NULL,
                    l.table_shape = {SHAPE}, l.predicted_ms_per_hour
             FROM {LEDGER} l LEFT JOIN ({}) own USING (index_name) LEFT JOIN pg_class t ON t.oid = to_regclass(l.table_name)
             WHERE l.state <> 'gone' ORDER BY l.started_at",
            owned::source()
        );
        self.query(&sql, &[], |row| LedgerRow {
            name: row.get(0),
            state: row.get::<String>(1).parse().unwrap_or(IndexState::Active),
            is_own: row.get(2),
            exists: row.get(3),
            has_same_table: row.get(4),
            predicted_ms_per_hour: row.get(5),
        })
    }

    pub fn misses_an_index(&self) -> bool {
        let sql = format!("SELECT FROM {LEDGER} WHERE state <> 'gone' AND to_regclass(index_name) IS NULL LIMIT 1");
        !self.query(&sql, &[], |_| ()).is_empty()
    }

    /// Gives each of the worker's indexes a row that is up to date, as is needed after a restore. Returns the names of
    /// those that had none.
    pub fn sync_with_catalog(&self) -> Vec<String> {
        let own = owned::source();
        let sql = format!(
            "WITH own AS MATERIALIZED (
                 SELECT own.index_name, t.oid::regclass::text AS table_name,
                        {SHAPE} AS table_shape, own.oid
                 FROM ({own}) own JOIN pg_class t ON t.oid = own.indrelid),
             refreshed AS (
                 UPDATE {LEDGER} l SET (table_name, table_shape) = (own.table_name, own.table_shape),
                        ended_at = CASE WHEN l.state = 'dropping' THEN l.ended_at END,
                        state = CASE WHEN l.state IN ('gone', 'kept') THEN 'active' ELSE l.state END
                 FROM own WHERE l.index_name = own.index_name AND (l.state IN ('gone', 'kept') OR
                      (l.table_name, l.table_shape) <> (own.table_name, own.table_shape))),
             added AS (
                 INSERT INTO {LEDGER} (index_name, table_name, table_shape, family, definition, state)
                 SELECT index_name, table_name, table_shape, table_name,
                        coalesce(substring(pg_get_indexdef(oid) FROM ' (USING [a-z]+ \\(.*)'), ''), 'active'
                 FROM own WHERE index_name NOT IN (SELECT index_name FROM {LEDGER}))
             SELECT index_name FROM own
             WHERE index_name NOT IN (SELECT index_name FROM {LEDGER} WHERE state NOT IN ('gone', 'kept'))"
        );
        self.query(&sql, &[], |row| row.get(0))
    }

    pub fn intend(&self, intent: &Intent) {
        let sql = format!(
            "INSERT INTO {LEDGER} (index_name, table_name, table_shape, family, definition, lead, state,
                             predicted_speedup, predicted_ms_per_hour)
             SELECT $1, t.oid::regclass::text, {SHAPE}, $3::regclass::text, $4, $5, 'building', $6, $7
             FROM pg_class t WHERE t.oid = $2"
        );
        let Intent { name, table, family, definition, leading_key, gain } = intent;
        let (speed_up, saved) = (finite(gain.map(|it| it.0)), finite(gain.map(|it| it.1)));
        self.run(&sql, &[name, table, family, definition, leading_key, &speed_up, &saved]);
    }

    /// Writes a decision down, to be published once it has been carried out. A decision to drop or keep the index gives
    /// way only to the states `Kept` and `Gone`. Returns whether the decision was written.
    pub fn decide(&self, index: &str, state: IndexState, decision: &Decision) -> bool {
        let sql = format!(
            "UPDATE {LEDGER} SET ({DECIDED}, state) = ($1, $2, $3, $4, $5, $7)
             WHERE index_name = $6 AND (state NOT IN ('dropping', 'kept') OR $7 IN ('kept', 'gone')) RETURNING true"
        );
        decision
            .as_arguments(&[&index, &<&str>::from(state)], |arguments| !self.query(&sql, arguments, |_| ()).is_empty())
    }

    /// Puts the last decision about an index in the history and the server's log.
    pub fn publish(&self, index: &str) {
        let select = format!(
            "SELECT table_name, index_name, definition, predicted_speedup, measured_speedup, {DECIDED}
             FROM {LEDGER} WHERE index_name = $1"
        );
        self.append(&select, &[&index]);
    }

    /// Publishes the decision to drop an index only once, though the drop may take several cycles to carry out.
    pub fn publish_once(&self, index: &str) {
        let sql =
            format!("UPDATE {LEDGER} SET ended_at = now() WHERE index_name = $1 AND ended_at IS NULL RETURNING true");
        if !self.query(&sql, &[&index], |_| ()).is_empty() {
            self.publish(index);
        }
    }

    /// Writes down and publishes a decision that needs no further action.
    pub fn record(&self, index: &str, state: IndexState, decision: &Decision) {
        if self.decide(index, state, decision) {
            self.publish(index);
        }
    }

    /// Logs something that the worker would do, and may not.
    pub fn advise(&self, table: Oid, index: Option<&str>, definition: &str, decision: &Decision) {
        let select = "SELECT t.oid::regclass::text, $7, nullif($8, ''), NULL::float8, NULL::float8, $1, $2, $3, $4, $5
                      FROM pg_class t WHERE t.oid = $6";
        decision.as_arguments(&[&table, &index, &definition], |arguments| self.append(select, arguments));
    }

    fn append(&self, select: &str, arguments: &[&dyn ToSql]) {
        let sql = format!(
            "INSERT INTO {LOG} (table_name, index_name, definition, predicted_speedup, measured_speedup, {DECIDED})
             {select}
             RETURNING translate(concat('stis: ', action, ' ', index_name || ' ', 'on ', table_name, ' ', definition || ' ',
                                        'in database ', quote_ident(current_database()), ': ', reason), E'\\r\\n', '  ')"
        );
        self.query(&sql, arguments, |row| Message::plain(row.get::<String>(0)).log());
        let oldest = format!("SELECT at FROM {LOG} ORDER BY at DESC OFFSET {HISTORY_ROWS} LIMIT 1");
        self.run(&format!("DELETE FROM {LOG} WHERE at <= ({oldest})"), &[]);
    }

    /// Marks the index as gone. Its row stays for as long as it may count against another try.
    pub fn close(&self, index: &str) {
        self.run(&format!("UPDATE {LEDGER} SET state = 'gone', ended_at = now() WHERE index_name = $1"), &[&index]);
        let sql = format!(
            "DELETE FROM {LEDGER} WHERE state = 'gone' AND coalesce(barred_until < now(), true) AND (
                 ended_at < now() - $1 OR ended_at <= (
                     SELECT ended_at FROM {LEDGER} WHERE state = 'gone' ORDER BY ended_at DESC OFFSET {HISTORY_ROWS} LIMIT 1))"
        );
        self.run(&sql, &[&(settings::expiry() * 10)]);
    }

    pub fn record_gain(&self, index: &str, gain: Gain) {
        let sql =
            format!("UPDATE {LEDGER} SET (measured_speedup, measured_ms_per_hour) = ($2, $3) WHERE index_name = $1");
        self.run(&sql, &[&index, &finite(Some(gain.0)), &finite(Some(gain.1))]);
    }

    /// A row that someone has locked misses these scans.
    pub fn record_scans(&self, scans: Vec<(String, i64)>) {
        let sql = format!(
            "UPDATE {LEDGER} l SET scans = l.scans + new.scans, last_used = now(), scans_by_day = (
                 SELECT jsonb_object_agg(day, total) FROM (
                     SELECT day, sum(scans::int8) AS total FROM (
                         SELECT * FROM jsonb_each_text(l.scans_by_day) UNION ALL SELECT current_date::text, new.scans::text
                     ) days (day, scans) WHERE day::date > current_date - {DAYS_OF_USE} GROUP BY day) totals)
             FROM unnest($1, $2) new (index_name, scans)
             WHERE l.index_name = new.index_name"
        );
        let (names, counts): (Vec<_>, Vec<_>) = scans.into_iter().unzip();
        self.table.hold();
        store::skipping_locked_rows(|| spi::run(&sql, &[&names, &counts]));
    }

    /// Blocks the index's definition for `settings::expiry`, and twice as long for each earlier penalty.
    pub fn penalize(&self, index: &str, penalty: i32) {
        self.block(index, penalty, "$3 * 2 ^ least(earlier, 6)", settings::expiry());
    }

    /// Blocks a definition whose build failed or gave way. The block lasts for two naptimes plus as long as the build
    /// ran, and longer each time.
    pub fn back_off(&self, index: &str) {
        self.block(
            index,
            0,
            "$3 * least(2 ^ least(earlier + 1, 6), 30) + (now() - l.started_at) * (earlier + 1)",
            settings::naptime(),
        );
    }

    fn block(&self, index: &str, penalty: i32, length: &str, unit: Duration) {
        let sql = format!(
            "UPDATE {LEDGER} l SET strikes = $2, barred_until = (
                 SELECT now() + {length} FROM (
                     SELECT count(DISTINCT o.barred_until) AS earlier FROM {LEDGER} o
                     WHERE (o.table_name, o.definition, o.strikes > 0) = (l.table_name, l.definition, $2 > 0)) record)
             WHERE index_name = $1"
        );
        self.run(&sql, &[&index, &penalty, &unit]);
    }

    pub fn blocklist(&self) -> Blocklist {
        let blocked = format!("FROM {LEDGER} WHERE barred_until > now()");
        let pairs = |sql: String| self.query(&sql, &[], |row| (row.get(0), row.get(1)));
        Blocklist {
            back_offs: pairs(format!("SELECT DISTINCT table_name, definition {blocked} AND strikes = 0 ORDER BY 1, 2")),
            definitions: pairs(format!("SELECT DISTINCT family, definition {blocked} AND strikes > 0 ORDER BY 1, 2")),
            leading_keys: pairs(format!(
                "SELECT family, lead FROM (SELECT DISTINCT family, lead, definition, strikes {blocked} AND lead IS NOT NULL) tries
                 GROUP BY 1, 2 HAVING sum(strikes) >= {BLOCKING_PENALTY}  ORDER BY 1, 2"
            )),
        }
    }
}

impl Blocklist {
    pub fn leading_key_of(index: &advisor::Index) -> String {
        index.keys[0].operand.sql.to_string()
    }

    pub fn is_backed_off(&self, table: Oid, index: &advisor::Index) -> bool {
        self.back_offs.contains(&(catalog::relation_name(table).unwrap_or_default(), index.definition()))
    }

    pub fn is_blocked(&self, family: Oid, index: &advisor::Index) -> bool {
        let family = catalog::relation_name(family).unwrap_or_default();
        self.definitions.contains(&(family.clone(), index.definition()))
            || self.leading_keys.contains(&(family, Self::leading_key_of(index)))
    }
}
