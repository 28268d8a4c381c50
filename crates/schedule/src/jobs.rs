//! Orders the worker's own jobs, which wait for its few processes as items do for a link.

use itertools::Itertools;

use crate::{Backlog, DispatchOrder, Dispatcher, Item, Level, PriorityClass, Rule};

/// Each priority stands for one of the five levels, the most urgent first.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum JobPriority {
    Revert,
    Request,
    Tuning,
    IndexTraining,
    OtherTraining,
}

impl JobPriority {
    fn level(self) -> Level {
        Level::ALL[self as usize]
    }

    /// Returns true if the running job is stopped for this one. A training goes on from its last round, while a build
    /// would start over.
    pub fn displaces(self, running: Self) -> bool {
        self < running && (self == Self::Revert || running == Self::OtherTraining)
    }
}

/// Returns the job that goes next. `waiting` has the oldest first.
pub fn next<T>(waiting: impl Iterator<Item = (T, JobPriority)>) -> Option<T> {
    let mut waiting = waiting.collect_vec();
    let mut backlog = Backlog::default();
    for (id, (_, priority)) in (1..).zip(&waiting) {
        backlog.add(Item { id, bucket: PriorityClass::numbered(*priority as u32).first_bucket(), sent_at: 0 });
    }
    let rank =
        |item: Item| DispatchOrder::Fixed(Rule::ByLevel).rank(waiting[item.id as usize - 1].1.level(), item.bucket);
    let taken = backlog.take_next(&mut Dispatcher::default(), &rank, 0)?;
    Some(waiting.swap_remove(taken.id as usize - 1).0)
}
