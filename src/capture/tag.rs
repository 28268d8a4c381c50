//! What the planner hook tells the executor hook.
//!
//! It travels in the plan's `invalItems`, which are copied with a cached plan and not sent to parallel workers. The
//! server only compares an item's cache number with real ones, which are never negative. `queryId` is left alone: it
//! belongs to pg_stat_statements.

use std::ffi::c_char;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, PlanInvalItem};

use super::{fingerprint, textless};
use crate::pg::ffi::unguarded;
use crate::pg::node::Ptr;

/// Numbers from `i32::MIN` up to this carry a fingerprint's high bits; those above it, a negated parameter number.
const LAST_FINGERPRINT: i32 = i32::MIN / 2 - 1;
const FINGERPRINT_BITS: u64 = (1 << 62) - 1;

/// The items for a query's plan; `None` if it touches no table that could be indexed.
///
/// # Safety
/// `text` is null or the C string that the query was parsed from.
pub unsafe fn for_query(query: Ptr<pg_sys::Query>, text: *const c_char) -> Option<Ptr<pg_sys::List>> {
    let mut items = null_mut();
    // SAFETY: the caller's.
    let has_text = query.stmt_location >= 0 && unsafe { text.as_ref() }.is_some_and(|&first| first != 0);
    let mut source = None;
    let mut on_parameter = |parameter: Ptr<pg_sys::Param>| {
        if has_text && parameter.location >= 0 {
            // SAFETY: the caller's.
            let source = *source.get_or_insert_with(|| unsafe { std::ffi::CStr::from_ptr(text) }.to_bytes());
            if written_number(source.get(parameter.location as usize..).unwrap_or_default()) != Some(parameter.paramid)
            {
                items = append(items, -parameter.paramid, parameter.location as u32);
            }
        }
    };
    let fingerprint = fingerprint::of(query, &mut on_parameter)? & FINGERPRINT_BITS;
    if !has_text {
        // SAFETY: the guard lets Rust unwind if the statement is cancelled meanwhile.
        unsafe { pgrx::pgrx_extern_c_guard(|| textless::remember(fingerprint, query)) };
    }
    // SAFETY: `append` returns a list.
    unsafe { Ptr::new(append(items, i32::MIN + (fingerprint >> 32) as i32, fingerprint as u32)) }
}

pub fn fingerprint(plan: Ptr<pg_sys::PlannedStmt>) -> Option<u64> {
    let item = items(plan).rfind(|item| item.cacheId <= LAST_FINGERPRINT)?;
    Some(((item.cacheId - i32::MIN) as u64) << 32 | u64::from(item.hashValue))
}

/// Where the text names a function's variable, as offsets into the whole source, and the parameter for each.
pub fn variables(plan: Ptr<pg_sys::PlannedStmt>) -> impl Iterator<Item = (i32, i32)> {
    let variables = items(plan).filter(|item| (LAST_FINGERPRINT + 1..0).contains(&item.cacheId));
    variables.map(|item| (item.hashValue as i32, -item.cacheId))
}

fn items(plan: Ptr<pg_sys::PlannedStmt>) -> impl DoubleEndedIterator<Item = Ptr<PlanInvalItem>> {
    plan.list(|it| it.invalItems).of_type()
}

fn append(list: *mut pg_sys::List, cache: i32, value: u32) -> *mut pg_sys::List {
    // SAFETY: the item is filled before the list gets it.
    unsafe {
        let item = unguarded::palloc(size_of::<PlanInvalItem>()).cast::<PlanInvalItem>();
        item.write(PlanInvalItem { type_: pg_sys::NodeTag::T_PlanInvalItem, cacheId: cache, hashValue: value });
        unguarded::lappend(list, item.cast())
    }
}

/// The `n` of a text that starts with `$n`.
fn written_number(text: &[u8]) -> Option<i32> {
    let mut digits = text.strip_prefix(b"$")?.iter().take_while(|byte| byte.is_ascii_digit());
    digits.try_fold(0_i32, |number, digit| number.checked_mul(10)?.checked_add((digit - b'0').into()))
}
