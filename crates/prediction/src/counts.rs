//! Estimates selectivities from samples of whole pages.
//!
//! The rows of a page are alike, so it is the number of pages with a hit that says how far a count can be trusted.

use itertools::Itertools;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{End, Uncertain};

/// Describes what a sample showed of one selectivity.
#[derive(Clone, Copy, Debug)]
pub struct Evidence {
    hits: f64,
    /// The hits lie on this many pages.
    pages: f64,
    /// This many rows, or pairs of rows, were tried.
    tries: f64,
    /// A page can hold this many hits.
    hits_per_page: f64,
    /// The sample is the whole table.
    is_complete: bool,
}

/// Holds the rows of a sample that pass some conditions.
pub struct SampledRows {
    /// Each row has the hash of its key, or `None` if a part of the key is NULL, and then its page. They are in the
    /// order of their pages.
    pub rows: Vec<(Option<u64>, u32)>,
    /// The sample holds this share of the table.
    pub share: f64,
}

/// Holds sampled rows by their keys.
pub struct KeyedRows {
    by_key: FxHashMap<u64, Vec<PageRun>>,
    rows: f64,
    pages: f64,
    share: f64,
}

/// Counts one key's rows on one page.
#[derive(Clone, Copy)]
struct PageRun {
    page: u32,
    rows: u32,
}

fn total(runs: &[PageRun]) -> f64 {
    runs.iter().map(|run| f64::from(run.rows)).sum()
}

impl KeyedRows {
    pub fn of(sample: &SampledRows) -> Self {
        let mut by_key = FxHashMap::<u64, Vec<PageRun>>::default();
        for (key, page) in sample.rows.iter().filter_map(|&(key, page)| Some((key?, page))) {
            let runs = by_key.entry(key).or_default();
            match runs.last_mut().filter(|run| run.page == page) {
                Some(run) => run.rows += 1,
                None => runs.push(PageRun { page, rows: 1 }),
            }
        }
        let pages = sample.rows.iter().map(|row| row.1).dedup().count() as f64;
        Self { by_key, rows: sample.rows.len() as f64, pages, share: sample.share }
    }

    /// Returns the pages that a key's rows lie on, for each row. That is known only where few keys span pages.
    pub fn pages_per_row(&self) -> Option<f64> {
        let runs = self.by_key.values().map(Vec::len).sum::<usize>();
        (runs > 0 && runs <= 2 * self.by_key.len())
            .then(|| runs as f64 / self.by_key.values().map(|runs| total(runs)).sum::<f64>())
    }
}

impl Evidence {
    /// `passing` are the pages of the rows that passed, in order, out of a sample of `rows` on `pages`.
    pub fn of_filter(passing: impl Iterator<Item = u32>, rows: usize, pages: usize, share: f64) -> Self {
        let runs = passing.dedup_with_count().map(|(rows, _)| rows).collect_vec();
        Self {
            hits: runs.iter().sum::<usize>() as f64,
            pages: runs.len() as f64,
            tries: rows as f64,
            hits_per_page: rows as f64 / pages.max(1) as f64,
            is_complete: share >= 1.0,
        }
    }

    /// Counts the pairs with equal keys. Both sides of a self-join come from the same pages, so a pair on one page is
    /// far likelier to be seen than any other, and counts for that much less.
    pub fn of_join(a: &KeyedRows, b: &KeyedRows, is_self_join: bool) -> Self {
        let (few, many) = if a.by_key.len() <= b.by_key.len() { (a, b) } else { (b, a) };
        let (mut hits, mut pages) = (0.0, [FxHashSet::default(), FxHashSet::default()]);
        for (ours, theirs) in few.by_key.iter().filter_map(|(key, ours)| Some((ours, many.by_key.get(key)?))) {
            hits += total(ours) * total(theirs);
            if is_self_join {
                let both = ours.iter().merge_join_by(theirs, |a, b| a.page.cmp(&b.page)).filter_map(|it| it.both());
                hits -= (1.0 - a.share) * both.map(|(a, b)| f64::from(a.rows * b.rows)).sum::<f64>();
            }
            for (pages, runs) in pages.iter_mut().zip([ours, theirs]) {
                pages.extend(runs.iter().map(|run| run.page));
            }
        }
        // A side that was read in full adds no error.
        let partial = [few, many].into_iter().zip(&pages).filter(|(side, _)| side.share < 1.0);
        Self {
            hits,
            pages: partial.map(|(_, pages)| pages.len()).min().unwrap_or(0) as f64,
            tries: a.rows * b.rows,
            hits_per_page: [a, b].map(|side| side.rows / side.pages.max(1.0)).into_iter().product(),
            is_complete: a.share >= 1.0 && b.share >= 1.0,
        }
    }

    /// The planner's estimate stands, unless it lies more than a standard error from the count.
    pub fn correct(self, planned: Uncertain) -> Uncertain {
        if self.tries == 0.0 {
            return planned;
        }
        if self.is_complete {
            // A value that matches nothing today stands for others that match a row.
            return Uncertain::exact((self.hits / self.tries).max(planned.likely().min(1.0 / self.tries)));
        }
        if self.hits == 0.0 {
            let likely = planned.likely().min(self.hits_per_page / self.tries);
            let high = planned.at(End::High).min((likely + 1.0 / self.tries).min(1.0));
            return Uncertain::between(planned.at(End::Low).min(likely / 2.0), likely, high);
        }
        // The square root of a count has a standard error of one half.
        let [low, high] = [-0.5, 0.5].map(|error| (1.0 + error / self.pages.sqrt()).powi(2) * self.hits / self.tries);
        // One page with a hit is no rarer than chance makes it, over so many statements.
        let low = if self.pages < 2.0 { low.min(planned.likely()) } else { low };
        Uncertain::between(low, planned.likely(), high.min(1.0))
    }
}
