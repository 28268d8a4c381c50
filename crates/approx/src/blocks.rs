//! Estimates aggregates from a table's current pages, by sampling one page at random from each equal stretch.

use itertools::Itertools;

use crate::estimate::{Pair, mix, pair};
use crate::{Aggregate, Estimate, Matches, Part};

pub struct Blocks {
    /// Each sampled page stands for this many pages.
    stride: f64,
    pub numbers: Vec<u64>,
    /// Each sampled page's rows end at this position in the `Matches`.
    pub ends: Vec<usize>,
}

impl Blocks {
    /// Chooses about `wanted` out of `pages`, or all of them if there are fewer than twice as many.
    pub fn choose(pages: u64, wanted: u64, random: &mut fastrand::Rng) -> Self {
        let count = if Self::takes_all(pages, wanted) { pages } else { wanted };
        let stride = pages.max(1) as f64 / count.max(1) as f64;
        let pick =
            |at: u64| if count == pages { at } else { (((at as f64 + random.f64()) * stride) as u64).min(pages - 1) };
        Self { stride, numbers: (0..count).map(pick).collect(), ends: Vec::new() }
    }

    pub fn takes_all(pages: u64, wanted: u64) -> bool {
        pages < 2 * wanted
    }

    /// Returns the estimated number of rows in all the pages, and its standard error.
    pub fn rows(&self) -> (f64, f64) {
        let sizes = [0].iter().chain(&self.ends).tuple_windows().map(|(start, end)| (end - start) as f64);
        let differences: f64 = sizes.clone().tuple_windows().map(|(a, b)| (a - b).powi(2)).sum();
        (sizes.sum::<f64>() * self.stride, (differences * self.scale()).sqrt())
    }

    /// Checks that the median group is in enough pages. Rows that share a page are much alike, and count as one.
    pub fn suffice(&self, matches: &Matches) -> bool {
        let pages = |rows: &Vec<usize>| rows.iter().map(|&row| self.block_of(row)).dedup().count();
        matches.suffice(0..matches.rows(), matches.by_group(0..matches.rows()).iter().map(pages).collect())
    }

    /// The variance comes from the differences between neighbouring pages, so it is smaller in an ordered table.
    pub fn estimate(&self, matches: &Matches, aggregates: &[Aggregate]) -> Part {
        let spreads = matches.spreads(0..matches.rows());
        let estimate = |rows: &[usize], at: usize, aggregate: Aggregate| {
            let values =
                rows.iter().filter_map(|&row| Some((self.block_of(row), matches.values[at][row]?))).collect_vec();
            let centre = values.iter().map(|it| it.1).sum::<f64>() / values.len().max(1) as f64;
            let total =
                |block: &[(usize, f64)]| block.iter().fold([0.0; 2], |sum, it| mix(sum, 1.0, pair(Some(it.1), centre)));
            let blocks: Vec<(usize, Pair)> =
                values.chunk_by(|a, b| a.0 == b.0).map(|it| (it[0].0, total(it))).collect();
            let mut estimate = Estimate::new(centre, [values.len() as f64 * self.stride, 0.0]);
            let of = |block: usize| blocks.binary_search_by_key(&block, |it| it.0).map_or([0.0; 2], |at| blocks[at].1);
            let steps =
                blocks.iter().flat_map(|it| [it.0, it.0 + 1]).dedup().filter(|it| (1..self.ends.len()).contains(it));
            steps.for_each(|block| {
                estimate.add_errors(aggregate, 1.0, self.scale(), mix(of(block), -1.0, of(block - 1)))
            });
            estimate.allow_for(aggregate, self.stride - 1.0, spreads[at].deviation);
            estimate
        };
        let groups = (0..).zip(matches.by_group(0..matches.rows())).filter(|(_, rows)| !rows.is_empty());
        let estimates =
            |rows: Vec<usize>| aggregates.iter().enumerate().map(|(at, &it)| estimate(&rows, at, it)).collect();
        Part {
            groups: groups.map(|(group, rows)| (group, estimates(rows))).collect(),
            unseen: Estimate::unseen(aggregates, &spreads, self.stride - 1.0),
        }
    }

    fn scale(&self) -> f64 {
        self.stride * (self.stride - 1.0) / 2.0
    }

    fn block_of(&self, row: usize) -> usize {
        self.ends.partition_point(|&end| end <= row)
    }
}
