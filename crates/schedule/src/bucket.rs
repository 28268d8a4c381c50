//! Says where an item waits. Three things are easy to confuse:
//!
//! - A class is the name that a user gives to a kind of item.
//! - A `PriorityClass` is where items queue. Alarms and requests have their own, and a normal item's follows from a
//!   hash of its class.
//! - A `Level`, from 1 to 5, says how urgent a priority class is at present. Several priority classes can share one.
//!
//! The items of one priority class lie in its size buckets, the smallest first, so only the first item of each priority
//! class can be next. A change of level or of policy therefore moves no item.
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

/// A size bucket holds the items of one priority class at one step of size.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct SizeBucket(pub i64);

impl PriorityClass {
    /// Alarms wait here, and a consumer checks for them before it takes any item.
    pub const ALARMS: Self = Self(1);
    /// Leased alarms move here, so that they do not lengthen that check.
    pub const ALARMS_TAKEN: Self = Self(2);
    pub const REQUESTED: Self = Self(3);

    /// Returns the priority class for the normal items of a user's class. Letter case does not matter.
    pub fn of_class(class: &str) -> Self {
        Self::numbered(crc32fast::hash(class.to_ascii_lowercase().as_bytes()))
    }

    pub(crate) fn numbered(number: u32) -> Self {
        Self(Self::REQUESTED.0 + 1 + i64::from(number))
    }

    /// Returns `None` for the priority class of a user's class, whose level depends on how that class is accessed.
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
