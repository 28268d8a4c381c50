//! Measures a statement's time over several cycles, and how far that time can be trusted.

use serde::{Deserialize, Serialize};
use traffic::Usage;

/// Holds sums over the cycles in which the statement ran. A unit is a call, or a row where a call writes several.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TimingStats {
    pub usage: Usage,
    /// Only cycles in which a call finished are counted.
    pub cycles: f64,
    pub units: f64,
    /// The products are time by time, time by units, and units by units.
    products: [f64; 3],
}

impl TimingStats {
    /// Adds one cycle, after multiplying the earlier sums by `decay`.
    pub fn add(&mut self, cycle: Usage, decay: f64) {
        let (time, units) = (cycle.milliseconds, cycle.finished.max(cycle.rows_written));
        let products = [time * time, time * units, units * units];
        self.usage = self.usage.combine(cycle, |old, new| old * decay + new);
        self.cycles = self.cycles * decay + f64::from(cycle.finished > 0.0);
        self.units = self.units * decay + units;
        self.products = std::array::from_fn(|at| self.products[at] * decay * decay + products[at]);
    }

    pub fn ms_per_unit(&self) -> Option<f64> {
        (self.units > 0.0).then(|| self.usage.milliseconds / self.units)
    }

    pub fn ms_per_call(&self) -> Option<f64> {
        self.per_call(self.usage.milliseconds)
    }

    pub fn cost_per_call(&self) -> Option<f64> {
        self.per_call(self.usage.plan_cost)
    }

    pub fn per_call(&self, sum: f64) -> Option<f64> {
        (self.usage.finished > 0.0).then(|| sum / self.usage.finished)
    }

    /// Returns the standard error of `ms_per_unit`, estimated from how the cycles differ.
    pub fn standard_error(&self) -> f64 {
        let mean = self.ms_per_unit().unwrap_or(0.0);
        let [time_time, time_units, units_units] = self.products;
        let residuals = (time_time - 2.0 * mean * time_units + mean * mean * units_units).max(0.0);
        (residuals * self.cycles / (self.cycles - 1.0).max(1.0)).sqrt() / self.units.max(1e-9)
    }
}
