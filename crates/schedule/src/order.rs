//! Ranks an item by its level and its size, with a fixed rule or with a table of what the policy says.

use envelope::{Format, Unreadable};
use serde::{Deserialize, Serialize};
use traffic::Microseconds;

use crate::bucket::{STEPS, STEPS_TO_DOUBLE};
use crate::{Level, SizeBucket};

const FORMAT: Format = Format { mark: b"STISSEND", version: 1 };

/// The lowest rank goes first, and of equal ranks the oldest item. Within a priority class, the rank must not fall as
/// size grows.
#[derive(Clone, Copy, Debug, PartialEq, PartialOrd)]
pub enum Rank {
    /// An alarm goes before anything else, however long that has waited.
    Alarm(f32),
    Ordinary(f32),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub enum Rule {
    #[default]
    WeightedShortestFirst,
    ShortestFirst,
    ByLevel,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum DispatchOrder {
    Fixed(Rule),
    /// The table holds, for each level, the rank at each step of size.
    Learned(Vec<f32>),
}

/// Holds what training makes of a channel. These types are a stored format: changing one needs a new version.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ChannelModel {
    pub order: DispatchOrder,
    pub best_rule: Rule,
    /// Both waits are means in seconds, weighted by level, on held-out traffic.
    pub rule_wait: f64,
    pub policy_wait: f64,
    /// The last delivery that training saw ended at this time.
    pub trained_until: Microseconds,
}

impl Rule {
    /// The default comes first, and so wins a tie.
    pub const ALL: [Self; 3] = [Self::WeightedShortestFirst, Self::ShortestFirst, Self::ByLevel];

    pub fn name(self) -> &'static str {
        ["weighted shortest first", "shortest first", "by level"][self as usize]
    }

    /// Returns how many steps of size one level is worth.
    fn steps_to_a_level(self) -> usize {
        [STEPS_TO_DOUBLE, 0, STEPS][self as usize]
    }
}

impl Default for DispatchOrder {
    fn default() -> Self {
        Self::Fixed(Rule::default())
    }
}

impl DispatchOrder {
    pub fn name(&self) -> &'static str {
        if let Self::Fixed(rule) = self { rule.name() } else { "learned" }
    }

    pub fn rank(&self, level: Level, bucket: SizeBucket) -> Rank {
        let step = bucket.step();
        match self {
            _ if level == Level::ALARM => Rank::Alarm(step as f32),
            Self::Fixed(rule) => Rank::Ordinary((level.place() * rule.steps_to_a_level() + step) as f32),
            Self::Learned(ranks) => Rank::Ordinary(ranks[slot(level, step)]),
        }
    }

    fn is_sound(&self) -> bool {
        let Self::Learned(ranks) = self else { return true };
        ranks.len() == Level::ALL.len() * STEPS && ranks.chunks(STEPS).all(<[f32]>::is_sorted)
    }
}

impl ChannelModel {
    pub fn to_bytes(&self) -> Vec<u8> {
        FORMAT.encode(self)
    }

    pub fn from_bytes(bytes: &[u8]) -> Result<Self, Unreadable> {
        Some(FORMAT.decode::<Self>(bytes)?).filter(|model| model.order.is_sound()).ok_or(Unreadable::Damaged)
    }
}

/// Returns the index of a level and a step of size in a table of ranks.
pub(crate) fn slot(level: Level, step: usize) -> usize {
    level.place() * STEPS + step
}
