//! Encodes rows as numbers that a network can learn. Each axis of a column becomes its rank, from -1 to 1, which is
//! uniform however skewed or many-peaked the values are. NULL ranks first, and categories rank by their bytes.

use std::ops::Range;

use itertools::Itertools;

use crate::sample::{SampleColumn, TableSample};

pub struct RowEncoding<'a> {
    sample: &'a TableSample,
    /// Each axis has its column's number, and the range of ranks that each of the column's values takes.
    axes: Vec<(usize, Vec<[f32; 2]>)>,
}

impl<'a> RowEncoding<'a> {
    /// The grouping columns come last, so that the generator's axes are the first `generated`.
    pub fn new(sample: &'a TableSample) -> Self {
        let order = (sample.grouping..sample.columns.len()).chain(0..sample.grouping);
        let of_column =
            |at: usize| (0..sample.columns[at].axes.max(1)).map(move |axis| (at, ranks(&sample.columns[at], axis)));
        Self { sample, axes: order.flat_map(of_column).collect() }
    }

    pub fn width(&self) -> usize {
        self.axes.len()
    }

    pub fn generated(&self) -> usize {
        self.axes.iter().filter(|axis| axis.0 >= self.sample.grouping).count()
    }

    pub fn axes_of(&self, column: usize) -> Range<usize> {
        let first = self.axes.iter().position(|axis| axis.0 == column).unwrap_or(0);
        first..first + self.sample.columns[column].axes.max(1)
    }

    pub fn column_of(&self, axis: usize) -> usize {
        self.axes[axis].0
    }

    /// Returns the middle of the ranks that the row's value takes.
    pub fn rank(&self, row: usize, axis: usize) -> f32 {
        self.within(row, axis, 0.5)
    }

    /// Returns the rank that is `share` of the way through those of the row's value. A random share spreads a value
    /// that many rows have over a smooth range.
    pub fn within(&self, row: usize, axis: usize, share: f32) -> f32 {
        let (column, stretches) = &self.axes[axis];
        let [low, high] = stretches[self.sample.columns[*column].codes[row] as usize];
        low + share * (high - low)
    }
}

fn ranks(column: &SampleColumn, axis: usize) -> Vec<[f32; 2]> {
    let mut counts = vec![0; column.values.len()];
    column.codes.iter().for_each(|&code| counts[code as usize] += 1);
    let compare = |&a: &usize, &b: &usize| match column.axes {
        0 => column.values[a].cmp(&column.values[b]),
        axes => column.places[a * axes + axis].total_cmp(&column.places[b * axes + axis]),
    };
    let (mut stretches, mut below) = (vec![[0.0; 2]; counts.len()], 0);
    for equals in (0..counts.len()).sorted_by(compare).collect_vec().chunk_by(|a, b| compare(a, b).is_eq()) {
        let ends = [below, below + equals.iter().map(|&code| counts[code]).sum::<usize>()];
        let stretch = ends.map(|rank| 2.0 * rank as f32 / column.codes.len() as f32 - 1.0);
        equals.iter().for_each(|&code| stretches[code] = stretch);
        below = ends[1];
    }
    stretches
}
