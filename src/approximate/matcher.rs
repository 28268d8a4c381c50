//! Evaluates a query's expressions on rows, with the server's own executor. It must run inside a sandbox.

use approx::{Aggregate, Matches};
use itertools::Itertools;
use pgrx::pg_sys;
use rustc_hash::FxHashMap;

use super::AggregateQuery;
use crate::pg::evaluator::{Evaluator, Program};
use crate::pg::node::Node;
use crate::pg::text;

pub struct Matcher {
    filter: Option<Program>,
    groups: Vec<Program>,
    json: Program,
    /// Each aggregate has its filter, its argument, and whether that argument is read as a number.
    arguments: Vec<(Option<Program>, Option<Program>, bool)>,
    numbers: FxHashMap<Vec<u8>, u32>,
    bytes: Vec<u8>,
    /// Each group that has been seen has its JSON here, at the group's number.
    pub keys: Vec<String>,
}

impl Matcher {
    pub fn new(query: &AggregateQuery) -> Self {
        let argument = |it: &super::query::AggregateCall| {
            let is_number = it.aggregate != Aggregate::Count;
            let argument = it.argument.map(|node| if is_number { node.to_float() } else { node });
            (it.filter.map(Program::of), argument.map(Program::of), is_number)
        };
        Self {
            filter: query.filter.map(Program::of),
            groups: query.groups.iter().map(|group| Program::of(group.1)).collect(),
            json: Program::of(Node::json_object(&query.groups)),
            arguments: query.wanted.iter().map(argument).collect_vec(),
            numbers: FxHashMap::default(),
            bytes: Vec::new(),
            keys: Vec::new(),
        }
    }

    pub fn matches(&self) -> Matches {
        Matches::new(self.arguments.len())
    }

    pub fn add(&mut self, row: &Evaluator, matches: &mut Matches) {
        if !self.filter.is_none_or(|filter| row.holds(filter)) {
            return matches.miss();
        }
        let group = self.group(row);
        let value = |&(filter, argument, is_number): &(Option<Program>, Option<Program>, bool)| match argument {
            _ if !filter.is_none_or(|filter| row.holds(filter)) => None,
            Some(argument) if is_number => row.number(argument),
            Some(argument) => row.run(argument).map(|_| 1.0),
            None => Some(1.0),
        };
        matches.hit(group, self.arguments.iter().map(value));
    }

    /// Returns the number of the row's group, which is found by the values' bytes. Equal values that are stored
    /// differently are merged later, by their JSON.
    fn group(&mut self, row: &Evaluator) -> u32 {
        self.bytes.clear();
        for value in self.groups.iter().map(|&group| row.run(group)) {
            self.bytes.push(value.is_some().into());
            if let Some(value) = &value {
                self.bytes.extend(value.bytes());
            }
        }
        if let Some(&number) = self.numbers.get(&self.bytes) {
            return number;
        }
        // SAFETY: `self.json` builds a JSON object, so its result is a jsonb datum.
        let json = row.run(self.json).map(|json| row.briefly(|| unsafe { text::output(pg_sys::JSONBOID, json.datum) }));
        self.numbers.insert(self.bytes.clone(), self.keys.len() as u32);
        self.keys.push(json.unwrap_or_default());
        self.keys.len() as u32 - 1
    }
}
