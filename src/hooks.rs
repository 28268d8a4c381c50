//! Dispatches the server's hooks to the parts of stis that need them. No other module has a hook.

use std::ffi::CStr;

use advisor::NAME_PREFIX;
use pgrx::pg_sys::{Oid, PlannedStmt, PlannerInfo, QueryDesc, RelOptInfo, SubTransactionId};

use crate::capture::{self, Tag};
use crate::pg::hooks::{CatalogChange, Hooks, IndexStatistics, PlannerCall, TransactionEvent, UtilityCall};
use crate::pg::node::Ptr;
use crate::pg::{self, probes, sandbox, store};
use crate::queue;
use crate::whatif::Planning;
use crate::worker::{self, DdlFollowUp};

struct Dispatch;

pub fn install() {
    pg::hooks::install::<Dispatch>();
}

/// Supplies pgrx's guard to the hooks that run without one of their own.
fn guarded<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: those hooks hold nothing with a destructor.
    unsafe { pgrx::pgrx_extern_c_guard(work) }
}

impl Hooks for Dispatch {
    fn plan(call: PlannerCall, plan: impl FnOnce() -> Ptr<PlannedStmt>) -> Ptr<PlannedStmt> {
        // The tag is made first, because planning rewrites the query in place.
        let tag =
            if Planning::asked_with(call.values).is_none() { Tag::for_query(call.query, call.text) } else { None };
        probes::start();
        let plan = plan();
        probes::take_back();
        if let Some(tag) = tag {
            tag.attach_to(plan);
        }
        plan
    }

    fn relation_info(root: Ptr<PlannerInfo>, table: Oid, info: Ptr<RelOptInfo>) {
        if let Some(planning) = Planning::behind(root) {
            guarded(|| planning.add_indexes(root, table, info));
            probes::track(info, "");
        } else {
            probes::track(info, NAME_PREFIX);
        }
    }

    fn execute(query: Ptr<QueryDesc>, run: impl FnOnce()) {
        capture::time_execution(query, run);
    }

    fn utility(call: UtilityCall, run: impl FnOnce()) {
        if let Some(follow_up) = guarded(|| DdlFollowUp::of(call.statement)) {
            run();
            guarded(|| follow_up.settle());
        } else if let Some(table) = call.statement.loaded_table() {
            if guarded(|| store::is_view_of_store(table)) {
                let level = guarded(sandbox::let_triggers_fire);
                run();
                guarded(|| level.end());
            } else {
                capture::time_load(guarded(|| capture::fingerprint_of_load(table)), call, run);
            }
        } else if !guarded(|| store::is_needless_refresh(call.statement)) {
            run();
        }
    }

    fn index_statistics(root: Ptr<PlannerInfo>, index: Oid, column: i16) -> Option<IndexStatistics> {
        Planning::behind(root)?.index_statistics(index, column)
    }

    fn index_name(index: Oid) -> Option<&'static CStr> {
        Planning::active()?.index_name(index)
    }

    fn final_paths(root: Ptr<PlannerInfo>) {
        if let Some(planning) = Planning::behind(root) {
            planning.finish(root);
        }
    }

    fn join_paths(root: Ptr<PlannerInfo>, sides: [Ptr<RelOptInfo>; 2]) {
        if let Some(planning) = Planning::behind(root) {
            planning.count_join(sides);
        }
    }

    fn catalog_change(change: CatalogChange) {
        worker::events::on_catalog_change(change);
    }

    fn transaction(event: TransactionEvent) {
        queue::pending::on_transaction(event);
        worker::events::on_transaction(event);
    }

    fn subtransaction_abort(id: SubTransactionId) {
        queue::pending::on_subtransaction_abort();
        worker::events::on_subtransaction_abort(id);
    }
}
