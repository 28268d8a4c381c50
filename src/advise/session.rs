//! Holds a workload and its existing indexes, ready for questions to the planner.

use std::time::Instant;

use advisor::Index;
use advisor::search::{self, Advice, Existing, Planner, Request, Strategy};
use learning::Loaded;

use super::{AdviceRequest, CandidateFilter, Inventory, WhatIfPlanner, Workload, budget};
use crate::pg::sandbox::PgResult;
use crate::whatif::{Pricer, WhatIfContext};

#[derive(Clone, Copy, PartialEq)]
pub enum AdviceMethod {
    Auto,
    Search,
    Ddpg,
}

pub struct AdvisorSession<P> {
    pub context: WhatIfContext,
    pub workload: Workload,
    pub filter: P,
    pub existing: Vec<Existing>,
    pub incumbents: Vec<Index>,
    /// The indexes that are not at stake have left this much of the budget.
    pub budget_bytes: u64,
    pub deadline: Option<Instant>,
}

impl AdvisorSession<Inventory> {
    /// Opens a session for manual advice. Also returns the whole budget.
    pub fn of(request: AdviceRequest, model: Option<&Loaded>) -> PgResult<(Self, u64)> {
        let AdviceRequest { sources, is_own_traffic, budget_bytes, deadline } = request;
        let mut context = WhatIfContext::new()?;
        let mut workload = Workload::load(sources, Vec::new(), &context, Pricer::new(model), deadline);
        let (filter, _, existing) = Inventory::under(&mut workload, &mut context, is_own_traffic)?;
        let whole = budget_bytes.map_or_else(budget::whole, Ok)?;
        let budget_bytes = whole.saturating_sub(budget::used()?);
        Ok((Self { context, workload, filter, existing, incumbents: Vec::new(), budget_bytes, deadline }, whole))
    }
}

impl<P: CandidateFilter> AdvisorSession<P> {
    pub fn open(&mut self) -> (Request<'_>, WhatIfPlanner<'_>) {
        let Self { context, workload, filter, existing, incumbents, budget_bytes, deadline } = self;
        let request = Request { statements: &workload.statements, existing, incumbents, budget_bytes: *budget_bytes };
        (request, WhatIfPlanner::new(context, workload, filter, *deadline))
    }

    /// Without a model, every method is the search.
    pub fn search(&mut self, method: AdviceMethod) -> (Advice, WhatIfPlanner<'_>) {
        self.search_by(method, search::search)
    }

    pub fn search_by<T>(
        &mut self,
        method: AdviceMethod,
        run: fn(Request, Strategy, &mut dyn Planner) -> T,
    ) -> (T, WhatIfPlanner<'_>) {
        let (request, mut planner) = self.open();
        let strategy = match (method, &planner.workload.bound_model) {
            (AdviceMethod::Auto, Some(guide)) => Strategy::Both(guide),
            (AdviceMethod::Ddpg, Some(guide)) => Strategy::Proposal(guide),
            _ => Strategy::Search,
        };
        (run(request, strategy, &mut planner), planner)
    }
}
