//! Represents one aggregate of one group in a form that adds up over the parts of a table.

use statrs::distribution::{ContinuousCDF, StudentsT};

use crate::matches::Spread;

const DEGREES_OF_FREEDOM: [f64; 2] = [2.0, 1000.0];

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Aggregate {
    Count,
    Sum,
    Average,
}

/// Holds the estimates for one part of a table. Each list has one estimate for each aggregate.
pub struct Part {
    /// Only groups in which a row was seen are listed, each with its number.
    pub groups: Vec<(u32, Vec<Estimate>)>,
    /// These estimates apply to every other group, which may have rows in this part although none was seen.
    pub unseen: Vec<Estimate>,
}

/// Holds a number of rows, and the sum of their values' excess over some centre. Without the centre, the variance of an
/// average of large, close values would be lost to rounding.
pub(crate) type Pair = [f64; 2];

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Estimate {
    centre: f64,
    totals: Pair,
    /// The order is the count's variance, the covariance of the two totals, and the excess's variance.
    variances: [f64; 3],
    /// The estimated variance is itself uncertain, most of all where a few rows make most of it.
    variance_of_variance: f64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interval {
    pub estimate: f64,
    pub low: f64,
    pub high: f64,
}

pub(crate) fn dot(a: Pair, b: Pair) -> f64 {
    a[0] * b[0] + a[1] * b[1]
}

pub(crate) fn mix(a: Pair, times: f64, b: Pair) -> Pair {
    [a[0] + times * b[0], a[1] + times * b[1]]
}

pub(crate) fn pair(value: Option<f64>, centre: f64) -> Pair {
    value.map_or([0.0; 2], |value| [1.0, value - centre])
}

impl Aggregate {
    /// Returns the aggregate's derivative by each total, up to a factor, given that `centre` is the values' average.
    pub(crate) fn slope(self, centre: f64) -> Pair {
        match self {
            Self::Count => [1.0, 0.0],
            Self::Sum => [centre, 1.0],
            Self::Average => [0.0, 1.0],
        }
    }
}

impl Estimate {
    pub const NUMBERS: usize = 7;

    pub(crate) fn new(centre: f64, totals: Pair) -> Self {
        Self { centre, totals, ..Self::default() }
    }

    /// Makes an estimate without error from `count` values whose `result` is known. A count's `result` is ignored.
    pub fn exact(aggregate: Aggregate, count: f64, result: f64) -> Self {
        if aggregate == Aggregate::Sum { Self::new(0.0, [count, result]) } else { Self::new(result, [count, 0.0]) }
    }

    /// Adds `copies` independent errors, each of the size of `error` times the square root of `scale`.
    pub(crate) fn add_errors(&mut self, aggregate: Aggregate, copies: f64, scale: f64, error: Pair) {
        let products = [error[0] * error[0], error[0] * error[1], error[1] * error[1]];
        self.variances = std::array::from_fn(|at| self.variances[at] + copies * scale * products[at]);
        self.variance_of_variance += copies * (scale * dot(aggregate.slope(self.centre), error).powi(2)).powi(2);
    }

    /// Widens the estimate for `rows` rows that may or may not exist, with values `distance` away from the centre.
    pub(crate) fn allow_for(&mut self, aggregate: Aggregate, rows: f64, distance: f64) {
        [[rows, 0.0], [0.0, rows * distance]].into_iter().for_each(|error| self.add_errors(aggregate, 1.0, 1.0, error));
    }

    /// Returns an estimate of zero rows for each aggregate, give or take `rows` rows with the given spread.
    pub(crate) fn unseen(aggregates: &[Aggregate], spreads: &[Spread], rows: f64) -> Vec<Self> {
        let unseen = |(&aggregate, spread): (&Aggregate, &Spread)| {
            let mut estimate = Self::new(spread.mean, [0.0; 2]);
            estimate.allow_for(aggregate, rows, spread.deviation);
            estimate
        };
        aggregates.iter().zip(spreads).map(unseen).collect()
    }

    pub fn count(self) -> f64 {
        self.totals[0]
    }

    fn around(self, centre: f64) -> Self {
        let shift = self.centre - centre;
        let [count, excess] = self.totals;
        let [of_count, joint, of_excess] = self.variances;
        let variances = [of_count, joint + shift * of_count, of_excess + shift * (2.0 * joint + shift * of_count)];
        Self { centre, totals: [count, excess + shift * count], variances, ..self }
    }

    /// Adds the estimates of two parts that were sampled independently.
    pub fn plus(self, other: Self) -> Self {
        let centre = if self.count() >= other.count() { self.centre } else { other.centre };
        let [a, b] = [self, other].map(|it| it.around(centre));
        let variances = std::array::from_fn(|at| a.variances[at] + b.variances[at]);
        Self {
            centre,
            totals: mix(a.totals, 1.0, b.totals),
            variances,
            variance_of_variance: a.variance_of_variance + b.variance_of_variance,
        }
    }

    /// Computes the interval by Student's t, with Satterthwaite's degrees of freedom. Returns `None` where SQL gives
    /// NULL.
    pub fn interval(self, aggregate: Aggregate, confidence: f64) -> Option<Interval> {
        let [count, excess] = self.totals;
        let (estimate, variance, divisor) = match aggregate {
            Aggregate::Count => (count, self.variances[0], 1.0),
            _ if count <= 0.0 => return None,
            Aggregate::Sum => (self.centre * count + excess, self.around(0.0).variances[2], 1.0),
            Aggregate::Average => {
                let average = self.centre + excess / count;
                (average, self.around(average).variances[2], count)
            }
        };
        let freedom =
            (2.0 * variance * variance / self.variance_of_variance).clamp(DEGREES_OF_FREEDOM[0], DEGREES_OF_FREEDOM[1]);
        let margin = match StudentsT::new(0.0, 1.0, freedom) {
            Ok(student) if variance > 0.0 => student.inverse_cdf(0.5 + confidence / 2.0) * variance.sqrt() / divisor,
            _ => 0.0,
        };
        let low = if aggregate == Aggregate::Count { (estimate - margin).max(0.0) } else { estimate - margin };
        Some(Interval { estimate, low, high: estimate + margin })
    }

    /// Returns the form in which an estimate travels between servers.
    pub fn to_numbers(self) -> [f64; Self::NUMBERS] {
        let Self { centre, totals: [count, excess], variances: [a, b, c], variance_of_variance } = self;
        [centre, count, excess, a, b, c, variance_of_variance]
    }

    pub fn from_numbers([centre, count, excess, a, b, c, variance_of_variance]: [f64; Self::NUMBERS]) -> Self {
        Self { centre, totals: [count, excess], variances: [a, b, c], variance_of_variance }
    }
}
