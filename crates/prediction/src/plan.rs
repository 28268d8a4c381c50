//! Describes a plan by what decides its time, and works out the rows of each operator.
//!
//! The planner's own row counts are rounded up to one at every step and multiply its errors, so rows are derived anew
//! from the selectivities.

use serde::{Deserialize, Serialize};
use strum::{EnumCount, EnumDiscriminants};

use crate::{End, Uncertain};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlanTree {
    pub root: PlanNode,
    pub work_mem_bytes: f64,
    pub hash_mem_bytes: f64,
    /// The shared buffers hold this many pages.
    pub buffers: f64,
    pub compilation: Compilation,
}

/// Says how far JIT compiles the plan.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Compilation {
    None,
    Plain,
    Optimized,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PlanNode {
    pub operator: PlanOperator,
    /// A join's outer side comes first.
    pub children: Vec<PlanNode>,
    /// A row of the output has this many bytes.
    pub width: f64,
    /// The node keeps this share of its table, of its input or, in a join, of all pairs.
    pub selectivity: Uncertain,
    /// These calls are made for each row that the node looks at.
    pub filter: Calls,
    /// These calls are made for each row of the output or, in an aggregate, of the input.
    pub output: Calls,
    pub subqueries: Vec<Subquery>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize, EnumDiscriminants)]
#[strum_discriminants(name(OperatorKind), derive(EnumCount))]
pub enum PlanOperator {
    SeqScan(ScannedTable),
    IndexScan(ScannedTable, IndexSearch),
    IndexOnlyScan(ScannedTable, IndexSearch),
    /// The selectivity is that of the finished bitmap.
    BitmapScan(ScannedTable, Vec<IndexSearch>, Uncertain),
    /// Reads the rows of a WITH query.
    StoredScan {
        rows: Uncertain,
    },
    /// Gets its rows from a function, a list of values or another server, of which only the planner's cost is known.
    OtherScan {
        rows: Uncertain,
        cost_in_rows: f64,
    },
    NestedLoop(JoinRule),
    HashJoin(JoinRule),
    MergeJoin(JoinRule),
    Sort {
        keys: Keys,
        is_incremental: bool,
    },
    HashAggregate(Grouping),
    /// Also stands for DISTINCT and set operations over sorted rows.
    SortedAggregate(Grouping),
    Window,
    Materialize,
    Memoize {
        distinct_keys: f64,
    },
    Limit {
        rows: f64,
    },
    Append,
    /// Each process does one part in `divisor` of the work below.
    Gather {
        workers: f64,
        divisor: f64,
    },
    /// Hands on its input.
    Projection,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct ScannedTable {
    /// Tells the plan's tables apart.
    pub id: u32,
    pub rows: f64,
    pub pages: f64,
    pub all_visible: f64,
    /// A row is taken apart up to the first of these columns for the filter, and up to the second if it passes.
    pub last_columns: [f64; 2],
    /// Parallel processes share the scan, and each reads one part in so many.
    pub divisor: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, EnumCount)]
pub enum IndexKind {
    /// A hash index counts as a btree.
    Btree,
    /// SP-GiST counts as GiST.
    Gist,
    NearestFirst,
    Gin,
    Brin,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct IndexSearch {
    pub kind: IndexKind,
    pub pages: f64,
    pub entries: f64,
    /// A list of values makes a descent for each.
    pub descents: f64,
    /// These are shares of the table's rows: those under the first key, those whose entries are read, and those found.
    pub leading: Uncertain,
    pub scanned: Uncertain,
    pub found: Uncertain,
    /// In the order of the first key, this share of the rows lies on another page than the row before.
    pub scatter: f64,
    /// The rows come in the order of their pages, as those of one btree key do.
    pub is_in_heap_order: bool,
    /// The values that a loop looks up correlate this strongly with the order in which they come.
    pub probe_order: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum JoinKind {
    Inner,
    /// The flags say whose unmatched rows are kept: the outer side's, and the inner side's.
    Outer([bool; 2]),
    /// Keeps the rows of this side that have a match, or for an anti-join those that have none.
    Semi {
        side: usize,
        is_anti: bool,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct JoinRule {
    pub kind: JoinKind,
    /// An outer row has at most one match.
    pub is_unique: bool,
    /// This share of all pairs has equal hash or merge keys, and reaches the filter.
    pub keys: Uncertain,
    /// This share of an outer join's rows passes the conditions that apply after it.
    pub afterwards: Uncertain,
    /// The planner expects a semi-join or an anti-join to keep this share of its side.
    pub planned_share: f64,
    /// Parallel processes each build one part in so many of a shared hash table.
    pub divisor: f64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Keys {
    pub count: f64,
    /// This many keys are of varying length, as text and numeric are.
    pub long: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Grouping {
    pub keys: Keys,
    /// The planner expects this many groups from `planned_input` rows.
    pub planned_groups: f64,
    pub planned_input: f64,
    /// Each row goes into this many grouping sets.
    pub sets: f64,
}

/// Sorts calls of functions and operators by what they work on.
#[derive(Clone, Copy, Debug, PartialEq, EnumCount)]
pub enum CallKind {
    /// The arguments are of fixed length.
    Simple,
    Numeric,
    Text,
    Pattern,
    /// Covers JSON, arrays, text search and every other type of varying length.
    Document,
    /// Covers the PostGIS functions that only read a box or a header.
    BoundingBox,
    Geometry,
    Geography,
    /// Covers the other costly functions, each by as many simple calls as it is declared to be worth.
    Declared,
    Aggregate,
    /// An aggregate with DISTINCT or ORDER BY sorts its input.
    SortingAggregate,
}

pub type Calls = [f64; CallKind::COUNT];

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Subquery {
    pub plan: PlanNode,
    pub runs: SubqueryRuns,
    /// The first row settles the result, as with EXISTS.
    pub stops_at_first_row: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum SubqueryRuns {
    Once,
    /// It runs for this share of the rows that the filter looks at.
    InFilter(f64),
    InOutput,
}

impl Grouping {
    /// Groups grow with the input as far as most rows start a group of their own.
    pub fn groups(self, input: f64) -> f64 {
        if self.keys.count == 0.0 {
            return 1.0;
        }
        let planned_input = self.planned_input.max(1.0);
        let growth = (input / planned_input).powf((self.planned_groups / planned_input).min(1.0));
        (self.planned_groups * growth).min(input * self.sets)
    }
}

impl JoinRule {
    /// Returns the share of a side's rows that have a match, when they have `matches` on average.
    pub fn matched(self, matches: f64) -> f64 {
        if self.is_unique { matches.min(1.0) } else { 1.0 - (-matches).exp() }
    }

    fn rows(self, sides: [f64; 2], selectivity: f64, end: End) -> f64 {
        let sides = [sides[0], sides[1] * self.divisor];
        let matched = |side: usize| self.matched(sides[1 - side] * selectivity);
        let pairs = sides[0] * sides[1] * selectivity;
        match self.kind {
            JoinKind::Inner => pairs,
            JoinKind::Outer(keeps) => {
                pairs + (0..2).filter(|&side| keeps[side]).map(|side| sides[side] * (1.0 - matched(side))).sum::<f64>()
            }
            // The planner knows of skew, and takes all else to match. Chance knows of neither. The truth lies between.
            JoinKind::Semi { side, is_anti } => {
                let by_chance = if is_anti { 1.0 - matched(side) } else { matched(side) };
                sides[side]
                    * match end {
                        End::Low => by_chance.min(self.planned_share),
                        End::Likely => by_chance.midpoint(self.planned_share),
                        End::High => by_chance.max(self.planned_share),
                    }
            }
        }
    }
}

impl PlanNode {
    pub fn new(operator: PlanOperator, children: Vec<Self>, width: f64) -> Self {
        let (filter, output) = Default::default();
        Self { operator, children, width, selectivity: Uncertain::ONE, filter, output, subqueries: Vec::new() }
    }

    /// Returns the rows of one whole run, in one process.
    pub fn rows(&self) -> Uncertain {
        use PlanOperator::*;
        let inputs: Vec<_> = self.children.iter().map(Self::rows).collect();
        let input = Uncertain::from_fn(|end| inputs.iter().map(|rows| rows.at(end)).sum());
        let before_filter = match &self.operator {
            SeqScan(heap) | IndexScan(heap, _) | IndexOnlyScan(heap, _) | BitmapScan(heap, ..) => {
                Uncertain::exact(heap.rows / heap.divisor)
            }
            StoredScan { rows } | OtherScan { rows, .. } => *rows,
            NestedLoop(rule) | HashJoin(rule) | MergeJoin(rule) => {
                let joined = |[outer, inner, selectivity]: [f64; 3], end| rule.rows([outer, inner], selectivity, end);
                return Uncertain::combine([inputs[0], inputs[1], self.selectivity], joined) * rule.afterwards;
            }
            HashAggregate(grouping) | SortedAggregate(grouping) => input.map(|rows| grouping.groups(rows)),
            Limit { rows } => input.map(|input| input.min(*rows)),
            Gather { divisor, .. } => input.map(|rows| rows * divisor),
            Sort { .. } | Window | Materialize | Memoize { .. } | Append | Projection => input,
        };
        before_filter * self.selectivity
    }

    pub fn heap(&self) -> Option<&ScannedTable> {
        use PlanOperator::*;
        match &self.operator {
            SeqScan(heap) | IndexScan(heap, _) | IndexOnlyScan(heap, _) | BitmapScan(heap, ..) => Some(heap),
            _ => None,
        }
    }

    pub fn heap_mut(&mut self) -> Option<&mut ScannedTable> {
        use PlanOperator::*;
        match &mut self.operator {
            SeqScan(heap) | IndexScan(heap, _) | IndexOnlyScan(heap, _) | BitmapScan(heap, ..) => Some(heap),
            _ => None,
        }
    }

    pub fn searches(&self) -> &[IndexSearch] {
        match &self.operator {
            PlanOperator::IndexScan(_, search) | PlanOperator::IndexOnlyScan(_, search) => std::slice::from_ref(search),
            PlanOperator::BitmapScan(_, searches, _) => searches,
            _ => &[],
        }
    }

    /// Returns this node and all below it, those of subqueries included.
    pub fn nodes(&self) -> Vec<&Self> {
        let mut nodes = vec![self];
        let mut next = 0;
        while let Some(&node) = nodes.get(next) {
            nodes.extend(node.children.iter().chain(node.subqueries.iter().map(|it| &it.plan)));
            next += 1;
        }
        nodes
    }
}
