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

    /// Applies a rule to estimates whose errors are independent. They are seldom all at one end, so the logarithms of
    /// their effects add as squares. The rule is also told at which end it may put a doubt of its own.
    pub(crate) fn combine<const N: usize>(inputs: [Self; N], rule: impl Fn([f64; N], End) -> f64) -> Self {
        let likely = inputs.map(Self::likely);
        let result = rule(likely, End::Likely);
        if result <= 0.0 {
            return Self::exact(0.0);
        }
        let mut squares = [0.0; 2];
        for end in [End::Low, End::High] {
            let with_one_moved =
                |moved| std::array::from_fn(|at| if at == moved { inputs[at].at(end) } else { likely[at] });
            for other in (0..N).map(|moved| rule(with_one_moved(moved), End::Likely)).chain([rule(likely, end)]) {
                squares[usize::from(other > result)] += (other / result).ln().powi(2);
            }
        }
        Self([result / squares[0].sqrt().exp(), result, result * squares[1].sqrt().exp()])
    }

    pub(crate) fn between(low: f64, likely: f64, high: f64) -> Self {
        Self([low, likely.max(low).min(high), high])
    }
}

impl Mul for Uncertain {
    type Output = Self;

    fn mul(self, other: Self) -> Self {
        let is_exact = |it: Self| it.0[0] == it.0[2];
        if is_exact(self) || is_exact(other) {
            return Self::from_fn(|end| self.at(end) * other.at(end));
        }
        Self::combine([self, other], |[a, b], _| a * b)
    }
}

impl Product for Uncertain {
    fn product<I: Iterator<Item = Self>>(factors: I) -> Self {
        factors.fold(Self::ONE, Mul::mul)
    }
}
