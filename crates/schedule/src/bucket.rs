//! Where an item waits. Items of one priority class share a level, and lie on its buckets by size, so only the first of each priority class
//! can be next. A change of level or of policy therefore moves no item.
//!
//! The numbers are stored with the items: changing one needs a migration.

use crate::Level;

pub const LARGEST_ITEM: u32 = 256 << 20;
/// Items up to this size count as equally small.
const SMALL: u32 = 256;
pub(crate) const STEPS_TO_DOUBLE: usize = 4;
pub(crate) const STEPS: usize = STEPS_TO_DOUBLE * (LARGEST_ITEM / SMALL).ilog2() as usize + 1;
const STEP_BITS: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct PriorityClass(i64);

/// A priority class and a step of size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SizeBucket(pub i64);

impl PriorityClass {
    /// Looked at for every item that is taken.
    pub const ALARMS: Self = Self(1);
    /// So that those which are leased do not lengthen that look.
    pub const ALARMS_TAKEN: Self = Self(2);
    pub const REQUESTED: Self = Self(3);

    /// Letter case does not matter.
    pub fn of_class(class: &str) -> Self {
        Self::numbered(crc32fast::hash(class.to_ascii_lowercase().as_bytes()))
    }

    pub(crate) fn numbered(number: u32) -> Self {
        Self(Self::REQUESTED.0 + 1 + i64::from(number))
    }

    /// Unless it depends on how a class is accessed.
    pub fn fixed_level(self) -> Option<Level> {
        match self {
            Self::ALARMS | Self::ALARMS_TAKEN => Some(Level::ALARM),
            Self::REQUESTED => Some(Level::REQUESTED),
            _ => None,
        }
    }

    pub fn bucket_for(self, bytes: u32) -> SizeBucket {
        SizeBucket(self.first_bucket().0 + step_of(bytes) as i64)
    }

    pub fn first_bucket(self) -> SizeBucket {
        SizeBucket(self.0 << STEP_BITS)
    }

    pub fn last_bucket(self) -> SizeBucket {
        SizeBucket(self.first_bucket().0 + (1 << STEP_BITS) - 1)
    }
}

impl SizeBucket {
    pub const LAST: Self = Self(i64::MAX);

    pub fn priority_class(self) -> PriorityClass {
        PriorityClass(self.0 >> STEP_BITS)
    }

    pub fn next(self) -> Option<Self> {
        self.0.checked_add(1).map(Self)
    }

    pub(crate) fn step(self) -> usize {
        ((self.0 - self.priority_class().first_bucket().0) as usize).min(STEPS - 1)
    }
}

pub(crate) fn step_of(bytes: u32) -> usize {
    let doublings = (f64::from(bytes.clamp(SMALL, LARGEST_ITEM)) / f64::from(SMALL)).log2();
    (doublings * STEPS_TO_DOUBLE as f64).ceil() as usize
}
