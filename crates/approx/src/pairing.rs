//! Gives each point a nearby anchor, by halving the anchors until one is left. That anchor is not always the nearest,
//! which does no harm, and the cells are boxes, as most filters are.

use std::ops::Range;

use itertools::Itertools;

/// Returns an anchor for each of `points`, in their order. The first two arguments each hold a count, and a function
/// that gives an item's position along an axis.
pub fn pair(
    anchors: (usize, impl Fn(usize, usize) -> f32),
    points: (usize, impl Fn(usize, usize) -> f32),
    axes: Range<usize>,
) -> Vec<usize> {
    let mut paired = vec![0; points.0];
    let mut cells = vec![((0..anchors.0).collect_vec(), (0..points.0).collect_vec())];
    while let Some((inside, unpaired)) = cells.pop() {
        let spread = |axis: usize| {
            let mean = inside.iter().map(|&it| f64::from(anchors.1(it, axis))).sum::<f64>() / inside.len() as f64;
            (inside.iter().map(|&it| (f64::from(anchors.1(it, axis)) - mean).powi(2)).sum::<f64>(), axis, mean)
        };
        let widest = axes.clone().map(spread).max_by(|a, b| a.0.total_cmp(&b.0));
        if let Some((_, axis, mean)) = widest
            && !unpaired.is_empty()
        {
            let (low, high): (Vec<_>, Vec<_>) = inside.iter().partition(|&&it| f64::from(anchors.1(it, axis)) <= mean);
            let (left, right) = unpaired.iter().partition(|&&it| f64::from(points.1(it, axis)) <= mean);
            if !low.is_empty() && !high.is_empty() {
                cells.extend([(low, left), (high, right)]);
                continue;
            }
        }
        unpaired.into_iter().for_each(|point| paired[point] = inside[0]);
    }
    paired
}
