//! Assigns the five levels. The first two are the sender's choice, and the rest follow how each of the user's classes
//! is accessed.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use traffic::Microseconds;

use crate::PriorityClass;

const HOUR: f64 = 3600e6;
/// An access counts half after this many microseconds.
const HALF_LIFE: f64 = 24.0 * HOUR;
/// A user's class is forgotten once its accesses have faded to this.
const FORGOTTEN: f64 = 0.01;
/// For levels 3 and 4, a user's class needs these shares of the utility of the channel's most useful class.
const LEAST_SHARES: [f64; 2] = [1.0 / 2.0, 1.0 / 32.0];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(from = "u8")]
pub struct Level(u8);

impl Level {
    pub const ALARM: Self = Self(1);
    pub const REQUESTED: Self = Self(2);
    pub const LOWEST: Self = Self(5);
    pub const ALL: [Self; 5] = [Self(1), Self(2), Self(3), Self(4), Self(5)];

    pub fn number(self) -> u8 {
        self.0
    }

    /// Returns the level's index in `ALL`.
    pub fn place(self) -> usize {
        usize::from(self.0 - 1)
    }

    /// Returns what a second of waiting at this level counts for.
    pub fn weight(self) -> f64 {
        f64::from(1 << (Self::LOWEST.0 - self.0))
    }
}

impl From<u8> for Level {
    fn from(number: u8) -> Self {
        Self(number.clamp(Self::ALARM.0, Self::LOWEST.0))
    }
}

/// Sums up the accesses to one of the user's classes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Interest {
    /// The count is faded up to `last_at`.
    pub accesses: f64,
    pub last_at: Microseconds,
}

impl Interest {
    pub fn merge(self, other: Self) -> Self {
        let last_at = self.last_at.max(other.last_at);
        Self { accesses: self.frequency(last_at) + other.frequency(last_at), last_at }
    }

    pub fn is_forgotten(self, now: Microseconds) -> bool {
        self.frequency(now) < FORGOTTEN
    }

    fn age(self, now: Microseconds) -> f64 {
        now.saturating_sub(self.last_at).max(0) as f64
    }

    fn frequency(self, now: Microseconds) -> f64 {
        self.accesses * (-self.age(now) / HALF_LIFE).exp2()
    }

    /// Returns frequency times recency. The added hour keeps the latest access from outweighing all others.
    fn utility(self, now: Microseconds) -> f64 {
        self.frequency(now) / (HOUR + self.age(now))
    }
}

/// Maps each of one channel's priority classes to its level.
#[derive(Default)]
pub struct Levels(FxHashMap<PriorityClass, Level>);

impl Levels {
    /// A priority class may come several times, and its accesses are then merged.
    pub fn new(interests: impl Iterator<Item = (PriorityClass, Interest)>, now: Microseconds) -> Self {
        let mut merged = FxHashMap::<PriorityClass, Interest>::default();
        for (priority_class, interest) in interests {
            merged.entry(priority_class).and_modify(|known| *known = known.merge(interest)).or_insert(interest);
        }
        merged.retain(|_, interest| !interest.is_forgotten(now));
        let most = merged.values().map(|it| it.utility(now)).fold(0.0, f64::max);
        let misses =
            |interest: Interest| LEAST_SHARES.iter().filter(|&share| interest.utility(now) < share * most).count();
        Self(
            merged
                .into_iter()
                .map(|(priority_class, interest)| (priority_class, Level(3 + misses(interest) as u8)))
                .collect(),
        )
    }

    pub fn of(&self, priority_class: PriorityClass) -> Level {
        priority_class.fixed_level().or_else(|| self.0.get(&priority_class).copied()).unwrap_or(Level::LOWEST)
    }
}
