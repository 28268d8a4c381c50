//! Turns a workload into steps that a DBA can run.

pub mod budget;
mod drops;
mod existing;
mod planner;
mod session;
mod sources;
mod steps;
mod workload;

use std::time::Instant;

use advisor::search::{self, Advice};
use itertools::Itertools;
use learning::Loaded;

use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, catalog, spi};
use crate::whatif::Hypothetical;

pub use existing::{IS_RELIED_ON, Inventory, RealIndex};
pub use planner::{CandidateFilter, WhatIfPlanner};
pub use session::{AdviceMethod, AdvisorSession};
pub use sources::{
    Observed, Source, captured as captured_source, given as given_sources, observed as observed_sources, split,
};
pub use steps::{Step, index_name, rounded};
pub use workload::Workload;

const MOST_NAMED_SKIPS: usize = 20;

pub struct AdviceRequest {
    pub sources: Vec<Source>,
    /// With the database's own traffic, every table's indexes are reviewed; otherwise those of the tables it uses.
    pub is_own_traffic: bool,
    pub budget_bytes: Option<u64>,
    pub deadline: Option<Instant>,
}

/// Holds the advice, with what lies behind it.
pub struct AdviceReport {
    pub workload: Workload,
    pub advice: Advice,
    /// Holds the hypothetical index behind each of the advice's choices.
    pub built: Vec<Hypothetical>,
    pub steps: Vec<Step>,
    /// See `search::search_with_gains`.
    pub gains: Vec<(u64, f64)>,
    /// This much of the budget was free before the advice.
    pub free_bytes: u64,
}

pub fn advice_report(request: AdviceRequest, model: Option<Loaded>) -> PgResult<AdviceReport> {
    let (mut session, _) = AdvisorSession::of(request, model.as_ref())?;
    session.workload.consult(model);
    let ((advice, gains), planner) = session.search_by(AdviceMethod::Auto, search::search_with_gains);
    let (mut built, _) = planner.finish(&advice);
    for index in &mut built {
        let name =
            catalog::relation(index.definition.table).and_then(|it| index_name(&it, &index.definition.index, "idx"));
        index.name = pg::text::encode(name.as_deref().unwrap_or("a new index"));
    }
    let steps = steps_of(&session, &advice, &built)?;
    Ok(AdviceReport { workload: session.workload, advice, built, steps, gains, free_bytes: session.budget_bytes })
}

fn steps_of(session: &AdvisorSession<Inventory>, advice: &Advice, built: &[Hypothetical]) -> PgResult<Vec<Step>> {
    let drops = drops::advise(&session.filter, &session.workload, built, &advice.prices)?;
    sandbox::neutral(pg::current_role(), || Ok(steps::in_order(&session.workload, &advice.choices, built, drops)))
}

/// Says in notices what it skipped and, if there is nothing to create, why.
pub fn recommend(request: AdviceRequest, method: AdviceMethod, model: Option<Loaded>) -> PgResult<Vec<Step>> {
    let (mut session, budget) = AdvisorSession::of(request, model.as_ref())?;
    session.workload.consult(model);
    let (advice, planner) = session.search(method);
    let (built, failures) = planner.finish(&advice);
    let AdvisorSession { workload, filter: inventory, .. } = &session;
    #[cfg(feature = "ablation")]
    crate::ablation::record(&advice);

    let skipped = workload.skipped.iter().cloned().chain(failures).unique_by(|(source, _)| *source).collect_vec();
    report_skipped(workload, &skipped);
    report_hazards(inventory);
    sandbox::neutral(pg::current_role(), || {
        explain_outcome(workload, &advice, budget, budget::used()?);
        suggest_extensions(workload, &advice);
        Ok(())
    })?;
    steps_of(&session, &advice, &built)
}

fn report_skipped(workload: &Workload, skipped: &[(usize, Message)]) {
    for (source, cause) in skipped.iter().take(MOST_NAMED_SKIPS) {
        let statement = pg::text::excerpt(&workload.sources[*source].text);
        Message::plain(format!("skipped a statement: {}", cause.text)).detail(statement).notice();
    }
    if skipped.len() > MOST_NAMED_SKIPS {
        let more = Message::plain(format!("skipped {} more statements", skipped.len() - MOST_NAMED_SKIPS));
        more.hint("The column \"skipped\" of stis_what_if() has every reason.").notice();
    }
}

/// Reports the hazards of the indexes that earlier advice named.
fn report_hazards(inventory: &Inventory) {
    let advised = inventory.by_table.values().flatten().filter(|it| it.advised && it.valid && !it.hazards.is_empty());
    for index in advised.sorted_by_key(|it| &it.name) {
        let risks = index.hazards.iter().join("; ");
        Message::plain(format!("index {} has a risk: {risks}", index.name))
            .hint("Drop it, or give it a name without \"stis_\" to accept that.")
            .notice();
    }
}

fn explain_outcome(workload: &Workload, advice: &Advice, budget: u64, spent: u64) {
    if advice.timed_out {
        Message::plain("time_limit ran out; this is the best advice found so far").notice();
    } else if !advice.choices.is_empty() {
    } else if workload.sources.is_empty() {
        let hint = "Let the application run for a while, or pass statements in \"queries\".";
        Message::plain("no index to create: there is no traffic yet").hint(hint).notice();
    } else if workload.statements.is_empty() {
        Message::plain("no index to create: every statement was skipped").notice();
    } else if let Some(smallest) = advice.smallest_left_out {
        let [budget, spent, smallest] = [budget, spent, smallest].map(catalog::size_pretty);
        Message::plain(format!("no index to create: none that is worth building fits the budget of {budget}"))
            .detail(format!("Earlier advice takes {spent} of it, and the smallest such index needs {smallest}."))
            .hint("Raise \"budget\".")
            .notice();
    } else {
        let detail = "No new index would save these statements enough to repay its space and its upkeep on writes.";
        Message::plain("no index to create: nothing is worth building").detail(detail).notice();
    }
}

/// Suggests extensions for the statements that the advice leaves slow.
fn suggest_extensions(workload: &Workload, advice: &Advice) {
    const SLOW_MS: f64 = 0.5;
    let slow = (0..workload.statements.len()).filter(|&it| advice.prices[it].time >= SLOW_MS);
    let wanted = slow.flat_map(|it| {
        workload.statements[it].scans.iter().flat_map(|scan| &scan.wanted_extensions).map(move |name| (name, it))
    });
    for (name, statement) in wanted.unique_by(|&(name, _)| name) {
        if spi::single::<bool>("SELECT true FROM pg_extension WHERE extname = $1", &[name]).is_none() {
            Message::plain(format!("the extension {name} would allow a better index"))
                .detail(pg::text::excerpt(&workload.source_of(statement).text))
                .hint(format!("Run CREATE EXTENSION {name}, and ask again."))
                .notice();
        }
    }
}
