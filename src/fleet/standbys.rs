//! Lists and polls the standbys that a primary has been told of. Each is a foreign table in the schema `stis_standby`,
//! since postgres_fdw connects only for a table.

use pgrx::PgSqlErrorCode::*;
use pgrx::pg_sys;
use traffic::Microseconds;
use tuning::standbys::{FORMAT, ServerIdentity, StandbyReport, Streams};

use super::nodes::{self, RemoteServer, TIMEOUT};
use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::types::{Bytes, Timestamp};
use crate::pg::{self, catalog, index, spi, text, transaction};
use crate::{capture, settings};

/// Holds what the named standbys report, and what that leaves unknown.
pub struct StandbyPoll {
    pub listed: Vec<String>,
    /// Each report comes with its standby's name. A standby that has two names is here once.
    pub reports: Vec<(String, StandbyReport)>,
    /// Of the standbys that did not answer, the last is kept with its error.
    pub silent: Option<(String, Message)>,
    pub has_unnamed: bool,
}

/// Adds a standby, which must answer now to the role that the worker has.
pub fn add(server: &str) -> PgResult<()> {
    let name = require_superuser(server)?;
    let lacks = "SELECT true FROM pg_foreign_server s WHERE srvname = $1::name AND NOT EXISTS (
                     SELECT FROM pg_options_to_table(s.srvoptions) WHERE option_name = $2)";
    sandbox::as_owner(pg::current_role(), || {
        spi::run(&format!("CREATE FOREIGN TABLE IF NOT EXISTS stis_standby.{name} () SERVER {name}"), &[]);
        spi::run(
            &format!("COMMENT ON FOREIGN TABLE stis_standby.{name} IS 'Marks the server as a standby for stis.'"),
            &[],
        );
        // Some of libpq's waits for a host that is down cannot be cancelled.
        for (option, value) in
            [("connect_timeout", TIMEOUT.as_secs().into()), ("tcp_user_timeout", TIMEOUT.as_millis())]
        {
            if spi::finds_any(lacks, &[&server, &option]) {
                spi::run(&format!("ALTER SERVER {name} OPTIONS (ADD {option} '{value}')"), &[]);
            }
        }
    });
    let listed = sandbox::attempt(|| {
        sandbox::see_latest_commits();
        all()
    });
    let fault = || Message::new(ERRCODE_WRONG_OBJECT_TYPE, format!("{name} is not a server of postgres_fdw"));
    let node = listed?.into_iter().find(|it| it.server == server).ok_or_else(fault)?;
    let fault = || refusal("it is this very server");
    sandbox::as_owner(pg_sys::BOOTSTRAP_SUPERUSERID.into(), || report_of(&node))?.ok_or_else(fault)?;
    Ok(())
}

pub fn remove(server: &str) -> PgResult<()> {
    let name = require_superuser(server)?;
    sandbox::as_owner(pg::current_role(), || spi::run(&format!("DROP FOREIGN TABLE stis_standby.{name}"), &[]));
    Ok(())
}

/// Returns the server's name, quoted.
fn require_superuser(server: &str) -> PgResult<String> {
    let fault = Message::new(ERRCODE_INSUFFICIENT_PRIVILEGE, "must be superuser to change the list of standbys");
    if catalog::is_superuser(pg::current_role()) { Ok(text::quote_identifier(server)) } else { Err(fault) }
}

fn all() -> PgResult<Vec<RemoteServer>> {
    Ok(nodes::all()?.into_iter().filter(|node| node.is_standby).collect())
}

/// The worker calls this outside a transaction. A cancel ends the poll.
pub fn poll() -> PgResult<StandbyPoll> {
    let (nodes, ages) = transaction::run(|| all().map(|nodes| (nodes, sender_ages())))?;
    let starts = |ages: &[Option<Microseconds>]| ages.iter().map(|age| Some(pg::clock() - (*age)?)).collect::<Vec<_>>();
    let mut streams = Streams { senders: starts(&ages), receivers: Vec::new() };
    let mut reports = Vec::<(String, StandbyReport)>::new();
    let mut silent = None;
    for node in &nodes {
        let asked_at = pg::clock();
        let fetch = || nodes::in_time(|| transaction::run(|| report_of(node)));
        match transaction::catching(fetch) {
            Ok(Some(report)) if reports.iter().all(|known| known.1.origin != report.origin) => {
                streams.senders.extend(starts(&report.sender_ages));
                streams.receivers.extend(report.receiver_age.map(|age| asked_at - age));
                reports.push((node.server.clone(), report));
            }
            Ok(_) => {}
            Err(fault) if fault.is_cancel() => return Err(fault),
            Err(fault) => silent = Some((node.server.clone(), fault)),
        }
    }
    let listed = nodes.into_iter().map(|node| node.server).collect();
    Ok(StandbyPoll { listed, reports, silent, has_unnamed: streams.reach_an_unnamed_standby() })
}

/// Returns `None` if the node is this server, as after a promotion. A standby's statements are planned with their
/// roles' rights and its values are read as they are, so the standby must be trusted.
fn report_of(node: &RemoteServer) -> PgResult<Option<StandbyReport>> {
    if !catalog::is_superuser(node.owner) {
        return Err(refusal("its foreign server does not belong to a superuser"));
    }
    let bytes = node.query::<Bytes>("SELECT stis_internal.stis_standby_news()")?.pop().unwrap_or_default();
    let report: StandbyReport = FORMAT.decode(&bytes.0).map_err(|cause| refusal(&format!("of its answer, {cause}")))?;
    let (own, other) = (origin(), report.origin);
    if (own.system, own.database) != (other.system, other.database) {
        Err(refusal("it is not a physical copy of this database"))
    } else if own == other {
        Ok(None)
    } else if other.is_standby {
        Ok(Some(report))
    } else {
        Err(refusal("it has been promoted"))
    }
}

fn refusal(cause: &str) -> Message {
    Message::new(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE, format!("the server cannot be used as a standby: {cause}"))
}

fn origin() -> ServerIdentity {
    let (system, started_at) = (pg::system_identifier(), pg::server_start());
    ServerIdentity { system, database: pg::current_database().to_u32(), started_at, is_standby: pg::is_standby() }
}

/// Encodes what a standby tells its primary. A partial report would be taken for the whole, so anything less is an
/// error.
pub fn own_report() -> PgResult<Vec<u8>> {
    let store = capture::store().ok_or_else(capture::not_preloaded)?;
    if !catalog::may_see_all_statements() {
        return Err(refusal("its user mapping lacks pg_read_all_stats"));
    }
    if settings::mode() == settings::Mode::Off && pg::is_standby() || sandbox::setting(c"track_counts") != "on" {
        return Err(refusal("stis.mode or track_counts is off there"));
    }
    let scans = "SELECT c.oid, pg_stat_get_numscans(c.oid), (SELECT sum(pg_stat_get_numscans(indexrelid))::int8 FROM pg_index WHERE indrelid = c.oid)
                 FROM pg_class c WHERE c.oid >= 16384 AND c.relkind IN ('r', 'm', 'i')";
    let entries = capture::visible_entries(store);
    sandbox::neutral(pg::current_role(), || {
        let read =
            |row: spi::Row| (row.get::<pg_sys::Oid>(0).to_u32(), [1, 2].map(|column| row.get::<i64>(column) as u64));
        let scans = spi::map(scans, &[], read).into_iter().filter(|(_, counts)| *counts != [0; 2]).collect();
        let indexes =
            spi::map("SELECT indexrelid FROM pg_index WHERE indisvalid", &[], |row| row.get::<pg_sys::Oid>(0).to_u32());
        let released = format!("SELECT indexrelid FROM pg_index i WHERE NOT indislive AND NOT {}", index::IS_EXPECTED);
        let released = spi::map(&released, &[&Timestamp(i64::MAX)], |row| row.get::<pg_sys::Oid>(0).to_u32());
        let receiver_age =
            spi::single(&format!("SELECT {AGE} FROM pg_stat_wal_receiver JOIN pg_stat_activity a USING (pid)"), &[]);
        let origin = origin();
        let sender_ages = sender_ages();
        Ok(FORMAT.encode(&StandbyReport { origin, receiver_age, sender_ages, entries, scans, indexes, released }))
    })
}

/// Computes a process's age in microseconds from its row `a` in pg_stat_activity.
const AGE: &str = "(extract(epoch FROM clock_timestamp() - a.backend_start) * 1e6)::int8";

/// Returns one age for each standby that streams from this server, and `None` for each idle slot that a standby may
/// use. The caller must have neutral settings.
pub fn sender_ages() -> Vec<Option<Microseconds>> {
    let sql = format!(
        "SELECT {AGE} FROM pg_stat_replication r JOIN pg_stat_activity a USING (pid) WHERE r.replay_lsn IS NOT NULL AND a.datid IS NULL
         UNION ALL SELECT NULL FROM pg_replication_slots WHERE slot_type = 'physical' AND NOT active"
    );
    spi::map(&sql, &[], |row| row.optional(0))
}
