//! Gives each point a nearby anchor, by halving the anchors until one is left. That is not always the nearest, which
//! does no harm, and its cells are boxes, as most filters are.

use std::ops::Range;

use itertools::Itertools;

/// Each function gives a place along an axis. Returns an anchor for each of `points`, in their order.
pub fn pair(
    anchors: (usize, impl Fn(usize, usize) -> f32),
    points: (usize, impl Fn(usize, usize) -> f32),
    axes: Range<usize>,
) -> Vec<usize> {
    let mut paired = vec![0; points.0];
    let mut cells = vec![((0..anchors.0).collect_vec(), (0..points.0).collect_vec())];
    while let Some((inside, visitors)) = cells.pop() {
        let spread = |axis: usize| {
            let mean = inside.iter().map(|&it| f64::from(anchors.1(it, axis))).sum::<f64>() / inside.len() as f64;
            (inside.iter().map(|&it| (f64::from(anchors.1(it, axis)) - mean).powi(2)).sum::<f64>(), axis, mean)
        };
        let widest = axes.clone().map(spread).max_by(|a, b| a.0.total_cmp(&b.0));
        let halves = widest.filter(|_| !visitors.is_empty()).map(|(_, axis, mean)| {
            let (low, high): (Vec<_>, Vec<_>) = inside.iter().partition(|&&it| f64::from(anchors.1(it, axis)) <= mean);
            let (left, right) = visitors.iter().partition(|&&it| f64::from(points.1(it, axis)) <= mean);
            [(low, left), (high, right)]
        });
        match halves.filter(|halves| halves.iter().all(|half| !half.0.is_empty())) {
            Some(halves) => cells.extend(halves),
            None => visitors.into_iter().for_each(|point| paired[point] = inside[0]),
        }
    }
    paired
}
