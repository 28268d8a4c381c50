//! What a query makes of some rows.

pub struct Matches {
    /// For each row, the number of its group; `None` if it does not pass the filter.
    pub(crate) groups: Vec<Option<u32>>,
    /// For each aggregate and each row.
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

    /// With each aggregate's argument.
    pub fn hit(&mut self, group: u32, arguments: impl Iterator<Item = Option<f64>>) {
        self.groups.push(Some(group));
        self.values.iter_mut().zip(arguments).for_each(|(values, argument)| values.push(argument));
        self.group_count = self.group_count.max(group as usize + 1);
    }

    pub(crate) fn value(&self, aggregate: usize, row: usize, group: usize) -> Option<f64> {
        self.values[aggregate][row].filter(|_| self.groups[row] == Some(group as u32))
    }

    /// For each group, those of these rows that are in it.
    pub(crate) fn by_group(&self, rows: std::ops::Range<usize>) -> Vec<Vec<usize>> {
        let mut members = vec![Vec::new(); self.group_count];
        rows.filter_map(|row| Some((row, self.groups[row]?)))
            .for_each(|(row, group)| members[group as usize].push(row));
        members
    }

    /// Whether these rows show enough to say anything of each aggregate. `evidence` has a count for each group.
    pub(crate) fn suffice(&self, rows: std::ops::Range<usize>, mut evidence: Vec<usize>) -> bool {
        const LEAST: usize = 30;
        evidence.retain(|&count| count > 0);
        evidence.sort_unstable();
        // A sum over mostly zeros rests on its few other values.
        let telling = |values: &Vec<Option<f64>>| {
            values[rows.clone()].iter().flatten().filter(|&&it| it != 0.0).nth(LEAST).is_some()
        };
        evidence.get(evidence.len() / 2).is_some_and(|&median| median >= LEAST) && self.values.iter().all(telling)
    }

    /// Of each aggregate's argument, over these rows.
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
