//! Prices plans by the planner's cost and by their predicted time.

use std::cell::RefCell;

use advisor::workload::Price;
use learning::Loaded;
use prediction::TimeModel;

use super::counting::RowCounter;
use super::statement::{PlannableStatement, Planned, Scenario};
use crate::pg::sandbox::PgResult;

/// Keeps the row counts of one call to stis, so that all of a statement's plans are priced with the same.
pub struct Pricer {
    counter: RefCell<RowCounter>,
    model: TimeModel,
}

impl Pricer {
    /// The database's index model may hold weights that were tuned on this server.
    pub fn new(stored: Option<&Loaded>) -> Self {
        let model = stored.map_or_else(TimeModel::shipped, |it| it.model.local_times.model());
        Self { counter: RefCell::default(), model }
    }

    /// Plans the statement as `PlannableStatement::plan` does, and also gives `read` the price.
    pub fn plan<T>(
        &self,
        statement: &PlannableStatement,
        scenario: Scenario,
        read: impl Fn(&Planned, Price) -> PgResult<T>,
    ) -> PgResult<T> {
        statement.plan(scenario.described(Some(&self.counter)), |planned| {
            let time = planned.trees.iter().map(|tree| self.model.forecast(tree).expected).sum();
            read(planned, Price { cost: planned.cost(), time })
        })
    }
}
