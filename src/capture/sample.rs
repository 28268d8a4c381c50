//! Records one execution, so that it can be planned again. This code runs inside the user's statement, so it only
//! copies: it calls no function of a type or a user, and reads no table.

use pgrx::pg_sys::{self, Oid};
use traffic::{Parameter, Sample, Variable};

use super::{tag, textless};
use crate::pg::node::Ptr;
use crate::pg::{self, catalog, memory, parameters, sandbox, text, version};

/// A text that is too long to keep is cut to this many bytes, enough to recognise it by.
const EXCERPT: usize = 1000;
/// The limit applies to all the values of a sample together, and again to its settings.
const MOST_VALUE_BYTES: usize = 256 << 10;

/// A sample is copied once and then encoded, in vectors that double as they grow.
const COPIES: usize = 4;
/// This allowance covers the list of settings, the catalog's rows and the like.
const SUNDRY_BYTES: usize = 256 << 10;

/// Returns `None` if memory is short.
pub fn take(
    fingerprint: u64,
    plan: Ptr<pg_sys::PlannedStmt>,
    source: &[u8],
    values: Option<Ptr<pg_sys::ParamListInfoData>>,
) -> Option<Sample> {
    let own =
        usize::try_from(plan.stmt_location).ok().and_then(|start| source.get(start..)).filter(|it| !it.is_empty());
    let own = own.map(|rest| rest.get(..plan.stmt_len as usize).filter(|it| !it.is_empty()).unwrap_or(rest));
    let text_bytes = own.map_or(Sample::LONGEST_TEXT, <[u8]>::len);
    let count = values.map_or(0, |list| list.numParams as usize);
    let bytes = text_bytes.min(Sample::LONGEST_TEXT) + 2 * MOST_VALUE_BYTES + count * size_of::<Parameter>();
    if !memory::has_room(COPIES * bytes + SUNDRY_BYTES) {
        return None;
    }
    let recalled = if own.is_none() { Some(textless::recall(fingerprint)) } else { None };
    let statement = own.or(recalled.as_deref()).unwrap_or_default();
    let cut = statement.len() > Sample::LONGEST_TEXT;

    let variable = |(offset, parameter)| Variable { offset: offset - plan.stmt_location, parameter };
    let (parameters, variables) = if cut {
        Default::default()
    } else {
        let parameters = values.map(|list| parameters::save(list, MOST_VALUE_BYTES));
        (parameters.unwrap_or_default(), tag::variables(plan).map(variable).collect())
    };
    let tables = plan.list(|it| it.rtable).of_type::<pg_sys::RangeTblEntry>().filter(|it| it.relid != Oid::INVALID);
    let named: Vec<_> =
        tables.filter_map(|table| Some((table.relid, version::updated_columns(plan, table)?))).collect();
    let mut room = MOST_VALUE_BYTES;
    let neutral = if recalled.is_some() { sandbox::neutral_settings() } else { Vec::new() };
    let settings = sandbox::session_settings()
        .into_iter()
        .chain(neutral)
        .filter(|(_, value)| take_room(&mut room, value.count_bytes()));
    Some(Sample {
        text: if cut { text::clip(statement, EXCERPT) } else { statement }.to_vec().into(),
        cut,
        in_trigger: pg::is_in_trigger(),
        uses_temporary_table: named.iter().any(|&(table, _)| catalog::is_temporary(table)),
        parameters,
        variables,
        settings: settings.map(|(name, value)| (name.into_bytes().into(), value.into_bytes().into())).collect(),
        updated_columns: named
            .iter()
            .flat_map(|(table, columns)| columns.iter().map(|&it| (table.to_u32(), it)))
            .collect(),
    })
}

fn take_room(room: &mut usize, bytes: usize) -> bool {
    let fits = bytes <= *room;
    if fits {
        *room -= bytes;
    }
    fits
}
