//! Computes the benefit network's inputs, which add the kinds of operators, selectivities and sizes to the paper's
//! encodings.

use advisor::search::Candidate;
use advisor::workload::Statement;
use advisor::{Clause, Condition, Index, Method, Scan, Test};

use crate::encoding::{CLAUSES, HASHED, one_hot};
use crate::history::MS_PER_COST;

const TESTS: usize = 5;
/// A statement has one token for its head, and one for each clause.
pub const TOKENS: usize = 1 + CLAUSES.len();
pub const TOKEN_WIDTH: usize = CLAUSES.len() + HASHED.width + TESTS + 6;
pub const PAIR_WIDTH: usize = HASHED.width + Method::ALL.len() + TESTS + 26;

/// Returns the statement's predicted time in the unit of the planner's cost, as the features compare it with pages.
fn time_as_cost(statement: &Statement) -> f64 {
    (statement.price.time / MS_PER_COST).max(1e-3)
}

/// Scales a quantity that spans many orders of magnitude, so that 150 becomes about 1.
fn scale(value: f64) -> f32 {
    value.clamp(1e-9, 1e12).ln() as f32 / 5.0
}

/// Returns `TOKENS` rows of `TOKEN_WIDTH` numbers.
pub fn tokens(statement: &Statement) -> Vec<f32> {
    let largest = statement.scans.iter().map(|scan| scan.pages).fold(1.0, f64::max);
    let describe = |mut bits: Vec<f32>, conditions: Vec<&Condition>| {
        bits.resize(CLAUSES.len() + HASHED.width, 0.0);
        bits.extend((0..TESTS).map(|test| f32::from(conditions.iter().any(|it| it.test as usize == test))));
        let narrowest = conditions.iter().map(|it| it.selectivity).fold(1.0, f64::min);
        let [conditions, scans] = [conditions.len(), statement.scans.len()].map(|count| 1.0 + count as f64);
        bits.extend(
            [
                narrowest,
                conditions,
                scans,
                largest / 1e3,
                time_as_cost(statement) / 1e4,
                statement.price.cost / time_as_cost(statement),
            ]
            .map(scale),
        );
        bits
    };
    let clause = |clause: Clause| {
        let belongs = |it: &&Condition| clause == if it.joins { Clause::Join } else { Clause::Where };
        let conditions = statement.scans.iter().flat_map(|scan| &scan.conditions).filter(belongs).collect();
        HASHED.clause(statement, clause).map_or(vec![0.0; TOKEN_WIDTH], |bits| describe(bits, conditions))
    };
    describe(HASHED.head(statement), Vec::new()).into_iter().chain(CLAUSES.into_iter().flat_map(clause)).collect()
}

/// Describes how well an index fits one scan.
struct KeyFit<'a> {
    scan: &'a Scan,
    /// The index can search by these conditions, which are in the order of its keys.
    served: Vec<&'a Condition>,
    is_in_alternative: bool,
    /// The index's predicate leaves this share of the rows. The share is `None` if the scan does not state that
    /// predicate.
    filtered: Option<f64>,
    ordered_keys: usize,
}

impl<'a> KeyFit<'a> {
    fn of(scan: &'a Scan, index: &Index) -> Self {
        let in_conjunction = served(&scan.conditions, index);
        let in_alternative = scan.alternatives.iter().map(|arm| served(arm, index)).find(|it| !it.is_empty());
        let filter = |condition: &advisor::Operand| {
            scan.filters.iter().find(|it| it.condition == *condition).map(|it| it.selectivity)
        };
        let is_fixed = |operand: &advisor::Operand| {
            scan.conditions.iter().any(|it| it.test == Test::Equal && !it.joins && it.operand == *operand)
        };
        let free_keys = index.keys.iter().filter(|key| index.method == Method::Btree && !is_fixed(&key.operand));
        Self {
            scan,
            is_in_alternative: in_conjunction.is_empty() && in_alternative.is_some(),
            served: if in_conjunction.is_empty() { in_alternative.unwrap_or_default() } else { in_conjunction },
            filtered: index.predicate.iter().map(filter).product(),
            ordered_keys: free_keys.zip(&scan.order).take_while(|(key, wanted)| key.operand == wanted.operand).count(),
        }
    }

    fn selectivity(&self, wanted: impl Fn(&Condition) -> bool) -> f64 {
        self.served.iter().filter(|it| wanted(it)).map(|it| it.selectivity).product::<f64>()
            * self.filtered.unwrap_or(1.0)
    }
}

/// A btree stops narrowing at its first key without an equality.
fn served<'a>(conditions: &'a [Condition], index: &Index) -> Vec<&'a Condition> {
    let mut found = Vec::new();
    for key in &index.keys {
        let serves = |it: &&Condition| {
            it.key(index.method).is_some_and(|way| (&way.operand, &way.class) == (&key.operand, &key.class))
        };
        let best = conditions.iter().filter(serves).min_by(|a, b| a.selectivity.total_cmp(&b.selectivity));
        found.extend(best);
        if index.method == Method::Btree && best.is_none_or(|it| !matches!(it.test, Test::Equal | Test::OneOf)) {
            break;
        }
    }
    found
}

/// Returns `PAIR_WIDTH` numbers for the scan that the index narrows most, or `None` if no scan can use the index.
pub fn pair(statement: &Statement, candidate: &Candidate) -> Option<Vec<f32>> {
    let index = &candidate.index;
    let fits: Vec<_> =
        statement.scans.iter().filter(|scan| scan.may_use(index)).map(|scan| KeyFit::of(scan, index)).collect();
    let possible = fits.iter().filter(|fit| fit.filtered.is_some());
    let fit = possible.min_by(|a, b| a.selectivity(|_| true).total_cmp(&b.selectivity(|_| true)))?;
    let (scan, lead) = (fit.scan, fit.served.first());
    let time = time_as_cost(statement);
    let is_pinned = |column: &advisor::Operand| index.predicate.iter().any(|it| it.shares_a_column_with(column));
    let covers = scan.columns.as_ref().is_some_and(|all| all.iter().all(|it| index.stores(it) || is_pinned(it)));
    let mentions_lead =
        |clause| scan.mentions.iter().any(|it| it.0 == clause && index.keys[0].operand.columns.contains(&it.1));

    let flags = [
        lead.is_some_and(|it| it.joins),
        lead.is_some_and(|it| it.follows_storage),
        fit.served.iter().any(|it| it.joins),
        fit.is_in_alternative,
        !index.predicate.is_empty(),
        fit.ordered_keys > 0,
        fit.ordered_keys > 0 && fit.ordered_keys == scan.order.len(),
        covers,
        mentions_lead(Clause::GroupBy),
        index.keys[0].operand.is_column(),
    ];
    let counts = [index.keys.len(), index.include.len(), fit.served.len(), fits.len(), statement.scans.len()];
    let (constant, whole) = (fit.selectivity(|it| !it.joins), fit.selectivity(|_| true));
    let pages = candidate.bytes as f64 / advisor::size::PAGE_BYTES as f64;
    let sizes = [
        constant,
        whole,
        lead.map_or(1.0, |it| it.selectivity),
        scan.selectivity,
        scan.rows / 1e5,
        scan.pages / time,
        (scan.pages + scan.rows / 100.0) / time,
        (1.0 + scan.rows * constant) / time,
        (1.0 + scan.rows * whole) / 100.0,
        pages / scan.pages.max(1.0),
        pages * constant / time,
    ];
    let kinds =
        [one_hot(index.method as usize, Method::ALL.len()), one_hot(lead.map_or(TESTS, |it| it.test as usize), TESTS)];
    let numbers = flags.map(f32::from).into_iter().chain(counts.map(|it| (it as f32).ln_1p())).chain(sizes.map(scale));
    Some(HASHED.path(index).into_iter().chain(kinds.concat()).chain(numbers).collect())
}
