//! Holds an estimate as a range.

use std::iter::Product;
use std::ops::Mul;

use serde::{Deserialize, Serialize};

/// An estimate that statistics support is still off by this factor now and then.
const DOUBT: f64 = 2.0;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum End {
    Low,
    Likely,
    High,
}

impl End {
    /// The weights are Simpson's, for a mean over the range.
    pub const WEIGHTED: [(Self, f64); 3] = [(Self::Low, 1.0 / 6.0), (Self::Likely, 4.0 / 6.0), (Self::High, 1.0 / 6.0)];
}

/// Holds a row count or a selectivity at each `End`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Uncertain([f64; 3]);

impl Uncertain {
    pub const ONE: Self = Self::exact(1.0);

    pub const fn exact(value: f64) -> Self {
        Self([value; 3])
    }

    pub fn from_fn(at: impl FnMut(End) -> f64) -> Self {
        Self([End::Low, End::Likely, End::High].map(at))
    }

    /// Returns the range of a selectivity that the planner estimated. `bound` is the most that it can be, should the
    /// planner's assumptions fail altogether. The range reaches halfway there, on a logarithmic scale.
    pub fn estimated(likely: f64, bound: f64) -> Self {
        let doubt = (bound / likely.max(f64::MIN_POSITIVE)).sqrt().max(DOUBT);
        Self([likely / doubt, likely, (likely * doubt).min(1.0)])
    }

    pub fn at(self, end: End) -> f64 {
        self.0[end as usize]
    }

    pub fn likely(self) -> f64 {
        self.at(End::Likely)
    }

    pub fn map(self, change: impl Fn(f64) -> f64) -> Self {
        Self(self.0.map(change))
    }

    pub(crate) fn between(low: f64, likely: f64, high: f64) -> Self {
        Self([low, likely.max(low).min(high), high])
    }
}

impl Mul for Uncertain {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        Self::from_fn(|end| self.at(end) * other.at(end))
    }
}

impl Product for Uncertain {
    fn product<I: Iterator<Item = Self>>(factors: I) -> Self {
        factors.fold(Self::ONE, Mul::mul)
    }
}
