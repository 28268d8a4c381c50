//! Records how a query filters and groups some rows, and what its aggregates read from them.

pub struct Matches {
    /// Each row has the number of its group, or `None` if it does not pass the filter.
    pub(crate) groups: Vec<Option<u32>>,
    /// The arguments are indexed by aggregate, and then by row.
    pub(crate) values: Vec<Vec<Option<f64>>>,
    pub(crate) group_count: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Spread {
    pub mean: f64,
    pub deviation: f64,
    pub least: f64,
    pub most: f64,
}

impl Matches {
    pub fn new(aggregates: usize) -> Self {
        Self { groups: Vec::new(), values: vec![Vec::new(); aggregates], group_count: 0 }
    }

    pub fn rows(&self) -> usize {
        self.groups.len()
    }

    pub fn miss(&mut self) {
        self.groups.push(None);
        self.values.iter_mut().for_each(|values| values.push(None));
    }

    /// Adds a row that passes the filter. `arguments` has one value for each aggregate.
    pub fn hit(&mut self, group: u32, arguments: impl Iterator<Item = Option<f64>>) {
        self.groups.push(Some(group));
        self.values.iter_mut().zip(arguments).for_each(|(values, argument)| values.push(argument));
        self.group_count = self.group_count.max(group as usize + 1);
    }

    pub(crate) fn value(&self, aggregate: usize, row: usize, group: usize) -> Option<f64> {
        let value = self.values[aggregate][row]?;
        (self.groups[row] == Some(group as u32)).then_some(value)
    }

    /// Returns the members of each group among `rows`.
    pub(crate) fn by_group(&self, rows: std::ops::Range<usize>) -> Vec<Vec<usize>> {
        let mut members = vec![Vec::new(); self.group_count];
        rows.filter_map(|row| Some((row, self.groups[row]?)))
            .for_each(|(row, group)| members[group as usize].push(row));
        members
    }

    /// Checks that `rows` show enough to estimate every aggregate. `evidence` has each group's count of rows or pages.
    pub(crate) fn suffice(&self, rows: std::ops::Range<usize>, mut evidence: Vec<usize>) -> bool {
        /// The median group needs this many rows or pages, and each aggregate more than this many non-zero values.
        /// With fewer, an estimate's error is too far from normal for its interval to be trusted.
        const LEAST: usize = 30;
        evidence.retain(|&count| count > 0);
        evidence.sort_unstable();
        // A sum over mostly zeros rests on its few other values.
        let has_enough_values = |values: &Vec<Option<f64>>| {
            values[rows.clone()].iter().flatten().filter(|&&it| it != 0.0).nth(LEAST).is_some()
        };
        evidence.get(evidence.len() / 2).is_some_and(|&median| median >= LEAST)
            && self.values.iter().all(has_enough_values)
    }

    /// Returns the spread of each aggregate's argument over `rows`.
    pub(crate) fn spreads(&self, rows: std::ops::Range<usize>) -> Vec<Spread> {
        let spread = |values: &Vec<Option<f64>>| {
            let values = values[rows.clone()].iter().flatten();
            let count = values.clone().count().max(1) as f64;
            let mean = values.clone().sum::<f64>() / count;
            let [least, most] = values.clone().fold([mean; 2], |[least, most], &it| [least.min(it), most.max(it)]);
            Spread { mean, deviation: (values.map(|it| (it - mean).powi(2)).sum::<f64>() / count).sqrt(), least, most }
        };
        self.values.iter().map(spread).collect()
    }
}
