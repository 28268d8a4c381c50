//! A workload and the indexes that it has, ready for questions to the planner.

use std::time::Instant;

use advisor::Index;
use advisor::search::{self, Advice, Existing, Planner, Request, Strategy};

use super::{Inventory, Oracle, Order, Policy, Workload, budget};
use crate::pg::sandbox::Outcome;
use crate::whatif::Workshop;

#[derive(Clone, Copy, PartialEq)]
pub enum Method {
    Auto,
    Search,
    Ddpg,
}

pub struct Study<P> {
    pub workshop: Workshop,
    pub workload: Workload,
    pub policy: P,
    pub existing: Vec<Existing>,
    pub incumbents: Vec<Index>,
    /// What the indexes that are not at stake have left.
    pub budget_bytes: u64,
    pub deadline: Option<Instant>,
}

impl Study<Inventory> {
    /// For manual advice. Also returns the whole budget.
    pub fn of(order: Order) -> Outcome<(Self, u64)> {
        let Order { sources, is_own_traffic, budget_bytes, deadline } = order;
        let mut workshop = Workshop::new()?;
        let mut workload = Workload::load(sources, Vec::new(), &workshop, deadline);
        let (policy, _, existing) = Inventory::under(&mut workload, &mut workshop, is_own_traffic)?;
        let whole = budget_bytes.map_or_else(budget::whole, Ok)?;
        let budget_bytes = whole.saturating_sub(budget::used()?);
        Ok((Self { workshop, workload, policy, existing, incumbents: Vec::new(), budget_bytes, deadline }, whole))
    }
}

impl<P: Policy> Study<P> {
    pub fn open(&mut self) -> (Request<'_>, Oracle<'_>) {
        let Self { workshop, workload, policy, existing, incumbents, budget_bytes, deadline } = self;
        let request = Request { statements: &workload.statements, existing, incumbents, budget_bytes: *budget_bytes };
        (request, Oracle::new(workshop, workload, policy, *deadline))
    }

    /// Without a model, every method is the search.
    pub fn search(&mut self, method: Method) -> (Advice, Oracle<'_>) {
        self.search_by(method, search::search)
    }

    pub fn search_by<T>(
        &mut self,
        method: Method,
        run: fn(Request, Strategy, &mut dyn Planner) -> T,
    ) -> (T, Oracle<'_>) {
        let (request, mut oracle) = self.open();
        let strategy = match (method, &oracle.workload.briefing) {
            (Method::Auto, Some(guide)) => Strategy::Both(guide),
            (Method::Ddpg, Some(guide)) => Strategy::Proposal(guide),
            _ => Strategy::Search,
        };
        (run(request, strategy, &mut oracle), oracle)
    }
}
