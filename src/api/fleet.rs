//! Implements the functions that reach a database's standbys and shards, and the one that a primary calls on a standby.

use crate::fleet::{nodes, standbys};
use crate::pg::function::ResultSet;
use crate::pg::report::Message;
use crate::pg::sandbox::PgResult;
use crate::pg::types::{Blob, Json};
use crate::pg::{self, text};
use crate::worker;

pub fn add_standby(name: Option<String>) -> PgResult<()> {
    pg::require_writable("stis_add_standby()")?;
    standbys::add(&server(name)?)?;
    worker::visit_at_commit();
    Ok(())
}

pub fn remove_standby(name: Option<String>) -> PgResult<()> {
    pg::require_writable("stis_remove_standby()")?;
    standbys::remove(&server(name)?)?;
    worker::visit_at_commit();
    Ok(())
}

pub fn standby_news() -> PgResult<Blob> {
    Ok(Blob::new(&standbys::own_report()?))
}

pub fn statuses(rows: ResultSet) -> PgResult<()> {
    ask(&rows, "stis_internal.stis_node_status", true)
}

/// Only shards are asked, because a standby's advice is part of its primary's.
pub fn advice(budget: Option<String>, rows: ResultSet) -> PgResult<()> {
    let budget = budget.map_or("NULL".into(), |it| text::quote_literal(&it));
    ask(&rows, &format!("stis_internal.stis_node_advice({budget})"), false)
}

fn ask(rows: &ResultSet, source: &str, with_standbys: bool) -> PgResult<()> {
    for node in nodes::all()?.iter().filter(|node| with_standbys || !node.is_standby) {
        let kind = if node.is_standby { "standby" } else { "shard" };
        match node.ask(source) {
            Ok(answers) => {
                for row in &answers {
                    rows.push(&[&node.server, &kind, &None::<String>, &Json(row)]);
                }
            }
            Err(fault) => rows.push(&[&node.server, &kind, &fault.in_full(), &Json("{}")]),
        }
    }
    Ok(())
}

fn server(name: Option<String>) -> PgResult<String> {
    name.ok_or_else(|| Message::bad_argument("server", "it is NULL").hint("Name a server of postgres_fdw."))
}
