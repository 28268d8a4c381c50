//! Takes down one execution, so that it can be planned again. It runs inside the user's statement, so it only copies:
//! it calls no function of a type or a user, and reads no table.

use pgrx::pg_sys::{self, Oid};
use traffic::{Parameter, Sample, Value, Variable};

use super::{tag, textless};
use crate::pg::datum::{self, Layout};
use crate::pg::node::Ptr;
use crate::pg::{catalog, memory, sandbox, text, version};

pub const LONGEST_TEXT: usize = 1 << 20;
/// Of a longer text, only enough to recognise it by.
const EXCERPT: usize = 1000;
/// For all the values of a sample together, and again for its settings.
const MOST_VALUE_BYTES: usize = 256 << 10;

/// A sample is copied once and then encoded, in vectors that double as they grow.
const COPIES: usize = 4;
/// For the list of settings, the catalog's rows and the like.
const SUNDRY_BYTES: usize = 256 << 10;

/// `None` if memory is short.
pub fn take(
    fingerprint: u64,
    plan: Ptr<pg_sys::PlannedStmt>,
    source: &[u8],
    values: Option<Ptr<pg_sys::ParamListInfoData>>,
) -> Option<Sample> {
    let own =
        usize::try_from(plan.stmt_location).ok().and_then(|start| source.get(start..)).filter(|it| !it.is_empty());
    let own = own.map(|rest| rest.get(..plan.stmt_len as usize).filter(|it| !it.is_empty()).unwrap_or(rest));
    let (text_bytes, count) = (own.map_or(LONGEST_TEXT, <[u8]>::len), values.map_or(0, |list| list.numParams as usize));
    let bytes = text_bytes.min(LONGEST_TEXT) + 2 * MOST_VALUE_BYTES + count * size_of::<Parameter>();
    if !memory::has_room(COPIES * bytes + SUNDRY_BYTES) {
        return None;
    }
    let recalled = own.is_none().then(|| textless::recall(fingerprint));
    let statement = own.or(recalled.as_deref()).unwrap_or_default();
    let cut = statement.len() > LONGEST_TEXT;

    let variable = |(offset, parameter)| Variable { offset: offset - plan.stmt_location, parameter };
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
        // SAFETY: reads a variable, and ignores its argument.
        in_trigger: unsafe { pg_sys::pg_trigger_depth(std::ptr::null_mut()) }.value() > 0,
        uses_temporary_table: named.iter().any(|&(table, _)| catalog::is_temporary(table)),
        parameters: values.filter(|_| !cut).map(parameters).unwrap_or_default(),
        variables: tag::variables(plan).filter(|_| !cut).map(variable).collect(),
        settings: settings.map(|(name, value)| (name.into_bytes().into(), value.into_bytes().into())).collect(),
        updated_columns: named
            .iter()
            .flat_map(|(table, columns)| columns.iter().map(|&it| (table.to_u32(), it)))
            .collect(),
    })
}

fn parameters(list: Ptr<pg_sys::ParamListInfoData>) -> Vec<Parameter> {
    let mut room = MOST_VALUE_BYTES;
    let parameter = |number: i32| {
        let mut workspace = pg_sys::ParamExternData::default();
        // SAFETY: the number is in range. A speculative fetch, as the planner's, gives no type rather than fail.
        let given = unsafe {
            match list.paramFetch {
                Some(fetch) => *pg_sys::ffi::pg_guard_ffi_boundary(|| fetch(list.raw(), number, true, &mut workspace)),
                None => *(*list.raw()).params.as_ptr().add(number as usize - 1),
            }
        };
        let value = if given.ptype == Oid::INVALID { return None } else { copy(given, &mut room) };
        Some(Parameter { number, type_oid: given.ptype.to_u32(), value })
    };
    (1..=list.numParams).filter_map(parameter).collect()
}

fn copy(given: pg_sys::ParamExternData, room: &mut usize) -> Value {
    if given.isnull {
        return Value::Null;
    }
    if !has_fixed_format(given.ptype) {
        return Value::Omitted;
    }
    let layout = Layout::of(given.ptype);
    if layout.by_value {
        return Value::ByValue(given.value.value() as u64);
    }
    // SAFETY: the value has the type that came with it, and lives as long as the statement.
    let value = unsafe { datum::Value::new(given.value, layout) };
    let bytes = take_room(room, value.full_size()).then(|| value.detached()).flatten();
    bytes.map_or(Value::Omitted, |bytes| Value::ByReference(bytes.into()))
}

/// A row type can be altered, and bytes kept from before would then be misread.
fn has_fixed_format(type_oid: Oid) -> bool {
    catalog::type_row(type_oid).is_some_and(|row| match row.typtype as u8 {
        pg_sys::TYPTYPE_BASE => row.typelem == Oid::INVALID || has_fixed_format(row.typelem),
        pg_sys::TYPTYPE_DOMAIN => has_fixed_format(row.typbasetype),
        pg_sys::TYPTYPE_RANGE => has_fixed_format(catalog::range_subtype(type_oid)),
        // SAFETY: a catalog look-up.
        pg_sys::TYPTYPE_MULTIRANGE => has_fixed_format(unsafe { pg_sys::get_multirange_range(type_oid) }),
        kind => kind == pg_sys::TYPTYPE_ENUM,
    })
}

fn take_room(room: &mut usize, bytes: usize) -> bool {
    room.checked_sub(bytes).map(|left| *room = left).is_some()
}
