//! A tag carries what the planner hook tells the executor hook.
//!
//! The tag travels in the plan's `invalItems`, which are copied with a cached plan and not sent to parallel workers.
//! The server only compares an item's cache number with real ones, which are never negative. `queryId` is left alone:
//! it belongs to pg_stat_statements.

use pgrx::pg_sys::{self, PlanInvalItem};

use super::{fingerprint, shared, textless};
use crate::pg::node::Ptr;
use crate::pg::plan::InvalItems;
use crate::pg::text::QueryText;

/// Numbers from `i32::MIN` up to this carry a fingerprint's high bits; those above it, a negated parameter number.
const LAST_FINGERPRINT: i32 = i32::MIN / 2 - 1;
const FINGERPRINT_BITS: u64 = (1 << 62) - 1;

pub struct Tag(InvalItems);

impl Tag {
    /// Returns `None` without preloading, for a query that a rule has added, and for one that touches no table that
    /// could be indexed.
    pub fn for_query(query: Ptr<pg_sys::Query>, text: QueryText) -> Option<Self> {
        if !query.canSetTag || shared::store().is_none() {
            return None;
        }
        let mut items = InvalItems::default();
        let mut source = None;
        let has_text = query.stmt_location >= 0 && !text.is_empty();
        let mut on_parameter = |parameter: Ptr<pg_sys::Param>| {
            if has_text && parameter.location >= 0 {
                let rest = source.get_or_insert_with(|| text.bytes()).get(parameter.location as usize..);
                if rest.and_then(written_number) != Some(parameter.paramid) {
                    items.push(-parameter.paramid, parameter.location as u32);
                }
            }
        };
        let fingerprint = fingerprint::of(query, &mut on_parameter)? & FINGERPRINT_BITS;
        if !has_text {
            // SAFETY: nothing here has a destructor. The guard lets Rust unwind after a cancel.
            unsafe { pgrx::pgrx_extern_c_guard(|| textless::remember(fingerprint, query)) };
        }
        items.push(i32::MIN + (fingerprint >> 32) as i32, fingerprint as u32);
        Some(Self(items))
    }

    pub fn attach_to(self, plan: Ptr<pg_sys::PlannedStmt>) {
        self.0.append_to(plan);
    }
}

pub fn fingerprint(plan: Ptr<pg_sys::PlannedStmt>) -> Option<u64> {
    let item = items(plan).rfind(|item| item.cacheId <= LAST_FINGERPRINT)?;
    Some(((item.cacheId - i32::MIN) as u64) << 32 | u64::from(item.hashValue))
}

/// Returns each offset in the whole source at which the text names a function's variable, with its parameter number.
pub fn variables(plan: Ptr<pg_sys::PlannedStmt>) -> impl Iterator<Item = (i32, i32)> {
    let variables = items(plan).filter(|item| (LAST_FINGERPRINT + 1..0).contains(&item.cacheId));
    variables.map(|item| (item.hashValue as i32, -item.cacheId))
}

fn items(plan: Ptr<pg_sys::PlannedStmt>) -> impl DoubleEndedIterator<Item = Ptr<PlanInvalItem>> {
    plan.list(|it| it.invalItems).of_type()
}

/// Returns the `n` of a text that starts with `$n`.
fn written_number(text: &[u8]) -> Option<i32> {
    let mut digits = text.strip_prefix(b"$")?.iter().take_while(|byte| byte.is_ascii_digit());
    digits.try_fold(0_i32, |number, digit| number.checked_mul(10)?.checked_add((digit - b'0').into()))
}
