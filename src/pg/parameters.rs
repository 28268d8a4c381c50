//! Copies a statement's parameters, and later gives them back: their types to the parser, their values to the planner.

use std::ffi::CStr;
use std::ptr::null_mut;

use pgrx::pg_guard;
use pgrx::pg_sys::{self, Datum, NodeTag, Oid};
use traffic::{Parameter, ParameterValue, Sample};

use super::datum::{self, Layout};
use super::node::{Node, Ptr, make_list};
use super::{catalog, ffi, text};

/// Values past `room` bytes in all are left out. Saving calls no function of a type, and reads no table.
pub fn save(list: Ptr<pg_sys::ParamListInfoData>, mut room: usize) -> Vec<Parameter> {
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

fn copy(given: pg_sys::ParamExternData, room: &mut usize) -> ParameterValue {
    if given.isnull {
        return ParameterValue::Null;
    }
    if !has_fixed_format(given.ptype) {
        return ParameterValue::Omitted;
    }
    let layout = Layout::of(given.ptype);
    if layout.by_value {
        return ParameterValue::ByValue(given.value.value() as u64);
    }
    // SAFETY: the value has the type that came with it, and lives as long as the statement.
    let value = unsafe { datum::Value::new(given.value, layout) };
    let Some(left) = room.checked_sub(value.full_size()) else { return ParameterValue::Omitted };
    *room = left;
    value.detached().map_or(ParameterValue::Omitted, |bytes| ParameterValue::ByReference(bytes.into()))
}

/// A row type can be altered, and bytes kept from before would then be misread.
fn has_fixed_format(type_oid: Oid) -> bool {
    catalog::type_row(type_oid).is_some_and(|row| match row.typtype as u8 {
        pg_sys::TYPTYPE_BASE => row.typelem == Oid::INVALID || has_fixed_format(row.typelem),
        pg_sys::TYPTYPE_DOMAIN => has_fixed_format(row.typbasetype),
        pg_sys::TYPTYPE_RANGE => has_fixed_format(catalog::range_subtype(type_oid)),
        pg_sys::TYPTYPE_MULTIRANGE => has_fixed_format(catalog::multirange_range(type_oid)),
        kind => kind == pg_sys::TYPTYPE_ENUM,
    })
}

/// Without captured parameters, the types of `$1` and so on are inferred, and the plan is a generic one.
pub fn analyze(statement: Node, text: &CStr, sample: &Sample) -> Ptr<pg_sys::Query> {
    let raw = Ptr::allocate(pg_sys::RawStmt { type_: NodeTag::T_RawStmt, stmt: statement.raw(), ..Default::default() });
    let (mut types, mut count) = (null_mut(), 0);
    // SAFETY: all that the state points to outlives the analysis.
    unsafe {
        let state = pg_sys::make_parsestate(null_mut());
        (*state).p_sourcetext = text.as_ptr();
        if sample.parameters.is_empty() {
            ffi::setup_parse_variable_parameters(state, &mut types, &mut count);
        } else {
            (*state).p_ref_hook_state = (&raw const *sample).cast_mut().cast();
            (*state).p_paramref_hook = Some(numbered);
            (*state).p_pre_columnref_hook = Some(named);
        }
        let query = pg_sys::transformTopLevelStmt(state, raw.raw());
        pg_sys::free_parsestate(state);
        Ptr::new(query).expect("it raises rather than return null")
    }
}

/// Always returns a new list, even an empty one, because the hooks recognise their planning by its address.
pub fn bind(sample: &Sample) -> pg_sys::ParamListInfo {
    let count = sample.parameters.last().map_or(0, |last| last.number);
    // SAFETY: the list has room for `count` values, and each is written.
    unsafe {
        let list = pg_sys::makeParamList(count);
        let values = (*list).params.as_mut_slice(count as usize);
        values.fill(pg_sys::ParamExternData::default());
        for parameter in &sample.parameters {
            values[parameter.number as usize - 1] = restore(parameter).unwrap_or_default();
        }
        list
    }
}

/// Writes the parameters as the server's log does: `$1 = '42', $2 = NULL`.
pub fn describe(sample: &Sample) -> String {
    let describe = |parameter: &Parameter| {
        let value = match restore(parameter) {
            None => "?".into(),
            Some(value) if value.isnull => "NULL".into(),
            // SAFETY: `restore` checked the value against its type.
            Some(value) => format!("'{}'", unsafe { text::output(value.ptype, value.value) }.replace('\'', "''")),
        };
        let variable = sample.variables.iter().find(|variable| variable.parameter == parameter.number);
        let name = variable.and_then(|it| sample.text.get(it.offset as usize..)).map(|rest| {
            let in_name = |byte: &&u8| byte.is_ascii_alphanumeric() || b"_$.\"".contains(byte) || !byte.is_ascii();
            text::decode(&rest[..rest.iter().take_while(in_name).count()])
        });
        format!("{} = {value}", name.unwrap_or_else(|| format!("${}", parameter.number)))
    };
    itertools::join(sample.parameters.iter().map(describe), ", ")
}

/// `None` leaves the value unknown to the planner.
fn restore(parameter: &Parameter) -> Option<pg_sys::ParamExternData> {
    let ptype = catalog::type_row(parameter.type_oid.into())?.oid;
    let layout = Layout::of(ptype);
    let value = match &parameter.value {
        ParameterValue::Null => None,
        ParameterValue::ByValue(word) if layout.by_value => Some(Datum::from(*word)),
        ParameterValue::ByReference(bytes)
            if !layout.by_value && (layout.length < 0 || layout.length as usize == bytes.len()) =>
        {
            Some(super::node::allocate_array(bytes.iter().copied()).into())
        }
        _ => return None,
    };
    let pflags = pg_sys::PARAM_FLAG_CONST as u16;
    Some(pg_sys::ParamExternData { value: value.unwrap_or(Datum::null()), isnull: value.is_none(), pflags, ptype })
}

/// Returns the parameter that the text names at `offset`, or else the one with `number`.
fn reference(state: *mut pg_sys::ParseState, offset: i32, number: Option<i32>) -> Option<Ptr<pg_sys::Param>> {
    // SAFETY: `analyze` put the sample there.
    let sample = unsafe { &*(*state).p_ref_hook_state.cast::<Sample>() };
    let number = sample.variables.iter().find(|it| it.offset == offset).map(|it| it.parameter).or(number)?;
    let place = sample.parameters.binary_search_by_key(&number, |parameter| parameter.number).ok()?;
    let type_oid = Oid::from(sample.parameters[place].type_oid);
    Some(Ptr::allocate(pg_sys::Param {
        xpr: pg_sys::Expr { type_: NodeTag::T_Param },
        paramkind: pg_sys::ParamKind::PARAM_EXTERN,
        paramid: number,
        paramtype: type_oid,
        paramtypmod: -1,
        paramcollid: catalog::type_collation(type_oid),
        location: offset,
    }))
}

#[pg_guard]
unsafe extern "C-unwind" fn numbered(
    state: *mut pg_sys::ParseState,
    written: *mut pg_sys::ParamRef,
) -> *mut pg_sys::Node {
    // SAFETY: the parser passes a live node.
    let written = unsafe { *written };
    reference(state, written.location, Some(written.number)).map_or(null_mut(), |it| it.node().raw())
}

#[pg_guard]
unsafe extern "C-unwind" fn named(
    state: *mut pg_sys::ParseState,
    written: *mut pg_sys::ColumnRef,
) -> *mut pg_sys::Node {
    // SAFETY: the parser passes a live node.
    let Some(written) = (unsafe { Ptr::new(written) }) else { return null_mut() };
    let Some(parameter) = reference(state, written.location, None) else { return null_mut() };
    // In an SQL function, `argument.field` is a field of the parameter. In PL/pgSQL it is the parameter itself.
    let is_row = catalog::type_row(parameter.paramtype).is_some_and(|row| row.typrelid != Oid::INVALID);
    let field = written.list(|it| it.fields).skip(1).last().and_then(Node::cast::<pg_sys::String>);
    if is_row && let Some(field) = field {
        let (name, row) = (make_list([field]), make_list([parameter]));
        // SAFETY: the call returns null if there is no such field.
        let selected = unsafe {
            pg_sys::ParseFuncOrColumn(state, name, row, (*state).p_last_srf, null_mut(), false, written.location)
        };
        if !selected.is_null() {
            return selected;
        }
    }
    parameter.node().raw()
}
