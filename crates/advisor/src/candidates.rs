//! Lists the indexes that are worth pricing for a scan. Their number grows linearly with the scan's conditions.

use itertools::Itertools;

use crate::index::{Index, Key, Method, starting_ascending};
use crate::shape::{Condition, Filter, Scan, Test};

/// A condition that passes more rows than this is no reason for an index.
const WEAKEST_SELECTIVITY: f64 = 0.5;
const MOST_SINGLES: usize = 8;
const MOST_JOINS: usize = 6;
const MOST_EQUALITIES: usize = 3;
const MOST_RANGES: usize = 2;
const MOST_KEYS: usize = 5;
const MOST_COLUMNS: usize = 8;

pub fn for_scan(scan: &Scan) -> Vec<Index> {
    let mut all = serving(scan, &scan.conditions, &scan.order);
    for arm in &scan.alternatives {
        all.extend(serving(scan, arm, &[]));
    }
    all.extend(partial(scan));
    all.extend(covering(scan, &all));
    all.iter().map(|index| guarded(scan, index)).unique().collect()
}

/// Returns one wider btree that does the work of both, if there is one.
pub fn merged(a: &Index, b: &Index) -> Option<Index> {
    let (long, short) = if a.keys.len() >= b.keys.len() { (a, b) } else { (b, a) };
    let alike = (long.table, long.method, &long.predicate) == (short.table, short.method, &short.predicate);
    if !alike || long.method != Method::Btree || long.keys[0] != short.keys[0] {
        return None;
    }
    let both = long.including(short.stored().filter(|operand| operand.is_column()));
    (both != *long && both.stored().count() <= MOST_COLUMNS).then_some(both)
}

fn serving(scan: &Scan, conditions: &[Condition], order: &[Key]) -> Vec<Index> {
    let by_selectivity = conditions.iter().sorted_by(|a, b| a.selectivity.total_cmp(&b.selectivity)).collect_vec();
    let mut indexes = singles(scan, &by_selectivity);
    indexes.extend(btrees(&by_selectivity, order).iter().map(|keys| Index::new(scan.table, Method::Btree, keys)));
    indexes.extend(gist_pairs(&by_selectivity).iter().map(|keys| Index::new(scan.table, Method::Gist, keys)));
    indexes
}

fn narrows(condition: &Condition) -> bool {
    condition.joins || condition.test == Test::Nearest || condition.selectivity <= WEAKEST_SELECTIVITY
}

fn singles(scan: &Scan, conditions: &[&Condition]) -> Vec<Index> {
    let (joins, others): (Vec<&Condition>, Vec<&Condition>) =
        conditions.iter().filter(|condition| narrows(condition)).partition(|condition| condition.joins);
    let mut indexes = Vec::new();
    for condition in others.iter().take(MOST_SINGLES).chain(joins.iter().take(MOST_SINGLES)) {
        let has = |method| condition.key(method).is_some();
        let suits = |method| match method {
            Method::Btree => true,
            Method::Hash => !has(Method::Btree),
            Method::Gin => !has(Method::Btree) && !has(Method::Hash),
            // Where both serve, GiST holds lossy signatures, whose false matches the planner does not price.
            Method::Gist => !has(Method::Btree) && !has(Method::Hash) && !has(Method::Gin),
            Method::SpGist => !has(Method::Btree) && !has(Method::Hash) && !has(Method::Gist),
            Method::Brin => has(Method::Btree) && condition.test == Test::Range && condition.follows_storage,
        };
        let ways = condition.ways.iter().filter(|way| suits(way.0));
        indexes.extend(ways.map(|(method, key)| Index::new(scan.table, *method, std::slice::from_ref(key))));
    }
    indexes
}

/// Returns the keys of the btree candidates. Equalities lead, most selective first; then come the ranges, or the order
/// that the statement asks for.
fn btrees(conditions: &[&Condition], order: &[Key]) -> Vec<Vec<Key>> {
    let keys = |most, wanted: &dyn Fn(&Condition) -> bool| {
        let served = conditions.iter().filter(|it| wanted(it)).filter_map(|it| it.key(Method::Btree));
        served.unique().take(most).cloned().collect_vec()
    };
    let equal = keys(MOST_EQUALITIES, &|it| !it.joins && it.test == Test::Equal && it.selectivity < 0.9);
    let joined = keys(MOST_JOINS, &|it| it.joins && it.test == Test::Equal);
    let ranges = keys(MOST_RANGES, &|it| it.test != Test::Equal && narrows(it));
    let order = starting_ascending(order);

    let mut heads = (0..=equal.len()).map(|length| equal[..length].to_vec()).collect_vec();
    heads.extend(joined.iter().map(|key| [std::slice::from_ref(key), &equal].concat()));
    let mut tails = vec![Vec::new(), order.iter().take(1).cloned().collect(), order];
    tails.extend(ranges.iter().map(|key| vec![key.clone()]));
    tails.extend(ranges.iter().cloned().permutations(2));

    let mut all = heads.iter().cartesian_product(&tails).map(|(head, tail)| [&head[..], tail].concat()).collect_vec();
    all.extend(joined.iter().take(4).cloned().permutations(2));
    all.push(joined);
    let distinct = |keys: Vec<Key>| keys.into_iter().unique_by(|key| key.operand.clone()).take(MOST_KEYS).collect_vec();
    all.into_iter().map(distinct).filter(|keys| !keys.is_empty()).collect()
}

/// Returns two-column GiST keys. Each pairs a search, such as a spatial one, with a second search or with a scalar that
/// has a GiST class, such as a time.
fn gist_pairs(conditions: &[&Condition]) -> Vec<Vec<Key>> {
    let keys = |searches: bool| {
        let chosen = conditions.iter().filter(|it| matches!(it.test, Test::Search | Test::Nearest) == searches);
        chosen
            .filter(|it| narrows(it) && !(searches && it.key(Method::Gin).is_some()))
            .filter_map(|it| it.key(Method::Gist))
            .unique()
            .take(2)
            .cloned()
            .collect_vec()
    };
    let (searches, scalars) = (keys(true), keys(false));
    let of_two_searches = searches.iter().array_combinations().map(|[a, b]| (a, b));
    let pairs = searches.iter().cartesian_product(&scalars).chain(of_two_searches);
    pairs.filter(|(a, b)| a.operand != b.operand).map(|(a, b)| vec![a.clone(), b.clone()]).collect()
}

fn partial(scan: &Scan) -> Vec<Index> {
    let narrow = scan.filters.iter().filter(|filter| filter.is_fixed && filter.selectivity <= WEAKEST_SELECTIVITY);
    let filters = narrow.sorted_by(|a, b| a.selectivity.total_cmp(&b.selectivity)).take(MOST_EQUALITIES).collect_vec();
    let restricted = |filters: &[&Filter]| {
        let pinned = |condition: &Condition| {
            let pins = |filter: &&Filter| filter.pins && filter.condition.columns == condition.operand.columns;
            condition.operand.is_column() && filters.iter().any(pins)
        };
        let free = scan.conditions.iter().filter(|condition| !pinned(condition)).cloned().collect_vec();
        let mut indexes = serving(scan, &free, &scan.order);
        // With nothing else to search by, the pinned column itself is the key, and deduplicates to almost nothing.
        let lone = scan.conditions.iter().find(|condition| pinned(condition)).and_then(|it| it.key(Method::Btree));
        indexes.extend(lone.map(|key| Index::new(scan.table, Method::Btree, std::slice::from_ref(key))));
        indexes.retain(|index| index.method != Method::Brin);
        indexes.iter().map(|index| index.restricted_to(filters.iter().map(|it| it.condition.clone()))).collect_vec()
    };
    [filters.len().min(1), filters.len()]
        .into_iter()
        .filter(|&n| n > 0)
        .flat_map(|n| restricted(&filters[..n]))
        .collect()
}

/// Widens btrees to allow an index-only scan: the longest for each first key and predicate, and each with a single key.
fn covering(scan: &Scan, indexes: &[Index]) -> Vec<Index> {
    let Some(columns) = &scan.columns else { return Vec::new() };
    let btrees = indexes.iter().filter(|index| index.method == Method::Btree);
    let longest = btrees.sorted_by_key(|index| std::cmp::Reverse(index.keys.len()));
    let shortest = indexes.iter().filter(|index| index.method == Method::Btree && index.keys.len() == 1);
    let widened = longest.unique_by(|index| (&index.keys[0], &index.predicate)).chain(shortest).map(|index| {
        let pinned = |column| {
            let held = scan.filters.iter().filter(|filter| filter.pins && index.predicate.contains(&filter.condition));
            held.into_iter().any(|filter| filter.condition.shares_a_column_with(column))
        };
        index.including(columns.iter().filter(|&column| !pinned(column)))
    });
    widened.filter(|index| index.stored().count() <= MOST_COLUMNS).collect()
}

/// An expression that can raise is indexed only on the rows that the statement lets it see.
fn guarded(scan: &Scan, index: &Index) -> Index {
    let protects = |filter: &&Filter| {
        index.keys.iter().any(|key| key.operand.may_raise && key.operand.shares_a_column_with(&filter.condition))
    };
    index.restricted_to(scan.filters.iter().filter(protects).map(|filter| filter.condition.clone()))
}
