//! The functions that reach a database's standbys and shards, and the one that a primary calls on a standby.

use crate::capture::Pause;
use crate::fleet::{nodes, standbys};
use crate::pg::call::Call;
use crate::pg::datum::{Blob, Json};
use crate::pg::report::Message;
use crate::pg::sandbox::Outcome;
use crate::pg::{self, text};

pub fn add_standby(call: &Call) -> Outcome<()> {
    let _pause = Pause::new();
    pg::require_writable("stis_add_standby()")?;
    standbys::add(&server(call)?)
}

pub fn remove_standby(call: &Call) -> Outcome<()> {
    let _pause = Pause::new();
    pg::require_writable("stis_remove_standby()")?;
    standbys::remove(&server(call)?)
}

pub fn standby_news(_: &Call) -> Outcome<Blob> {
    let _pause = Pause::new();
    Ok(Blob::new(&standbys::own_news()?))
}

pub fn statuses(call: &Call) -> Outcome<()> {
    ask(call, "stis_internal.stis_node_status", true)
}

/// A standby's advice is in its primary's.
pub fn advice(call: &Call) -> Outcome<()> {
    let budget = call.argument::<String>(0).map_or("NULL".into(), |it| text::quote_literal(&it));
    ask(call, &format!("stis_internal.stis_node_advice({budget})"), false)
}

fn ask(call: &Call, source: &str, with_standbys: bool) -> Outcome<()> {
    let _pause = Pause::new();
    for node in nodes::all()?.iter().filter(|node| with_standbys || !node.is_standby) {
        let kind = if node.is_standby { "standby" } else { "shard" };
        match node.ask(source) {
            Ok(rows) => rows.iter().for_each(|row| call.emit(&[&node.server, &kind, &None::<String>, &Json(row)])),
            Err(fault) => call.emit(&[&node.server, &kind, &fault.in_full(), &Json("{}")]),
        }
    }
    Ok(())
}

fn server(call: &Call) -> Outcome<String> {
    call.argument(0).ok_or_else(|| Message::bad_argument("server", "it is NULL").hint("Name a server of postgres_fdw."))
}
