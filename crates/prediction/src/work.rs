//! Counts the work that each operator of a plan does, over all its runs.

use itertools::Itertools;
use strum::EnumCount;

use crate::End;
use crate::plan::{
    CallKind, Compilation, Grouping, IndexKind, IndexSearch, JoinKind, JoinRule, Keys, OperatorKind, PlanNode,
    PlanOperator, PlanTree, ScannedTable, SubqueryRuns,
};

const PAGE_BYTES: f64 = 8192.0;
/// The server keeps about this many bytes beside each row that it sorts, hashes or stores.
const ROW_OVERHEAD: f64 = 40.0;
/// A bitmap takes this many bytes for each page whose rows it lists.
const BITMAP_ENTRY_BYTES: f64 = 64.0;
/// Cache misses are counted in doublings of a structure's size beyond this.
const CACHE_BYTES: f64 = 1e6;

/// Each unit is a step that takes about the same time wherever it is done.
#[derive(Clone, Copy, Debug, EnumCount)]
pub enum Unit {
    Startup,
    Rescan,
    SeqPage,
    SeqRow,
    ColumnRead,
    SeqPageUnbuffered,
    BtreeDescent,
    DescentMiss,
    BtreeEntry,
    EntrySkipped,
    /// The first search of a GiST or GIN index sets up its support functions.
    SearchStartup,
    GistDescent,
    GistEntry,
    NearestEntry,
    GinDescent,
    GinEntry,
    BrinPage,
    IndexPage,
    IndexOnlyRow,
    Fetch,
    PageVisit,
    PageVisitMiss,
    PageVisitUnbuffered,
    BitmapPage,
    BitmapRow,
    CostInRows,
    LoopPair,
    JoinPair,
    HashInsert,
    HashInsertMiss,
    HashProbe,
    HashProbeMiss,
    MergeRow,
    ByteStored,
    RowSpilled,
    SortRow,
    Comparison,
    LongComparison,
    RowReplayed,
    GroupKey,
    LongGroupKey,
    HashGroupRow,
    HashGroupMiss,
    Group,
    WindowRow,
    MemoizeProbe,
    RowPassed,
    ByteReturned,
    Worker,
    RowGathered,
    Compiled,
    Optimized,
    /// A spatial test is mostly settled by the boxes, unless it holds.
    GeometryMatch,
    GeographyMatch,
}

/// A node has an amount for each `Unit`, and then for each `CallKind`.
pub const AMOUNTS: usize = Unit::COUNT + CallKind::COUNT;
const NUMBERS: usize = 10;
pub const FEATURES: usize = OperatorKind::COUNT + IndexKind::COUNT + NUMBERS;

pub struct NodeWork {
    pub kind: OperatorKind,
    pub amounts: [f32; AMOUNTS],
    /// The features describe the setting in which the work is done.
    pub features: [f32; FEATURES],
}

/// Says what a node's parent asks of it.
#[derive(Clone, Copy)]
struct Demand {
    runs: f64,
    /// The parameters from outside the nearest loop change this many times, and stored rows with them.
    fresh_runs: f64,
    /// A run stops after this share of its rows.
    share: f64,
    /// The share comes from a LIMIT, of which a sort is told.
    is_bounded: bool,
    workers: f64,
}

struct WorkCounter<'a> {
    tree: &'a PlanTree,
    end: End,
    /// This share of the plan's tables does not fit in the shared buffers.
    unbuffered: f64,
    nodes: Vec<NodeWork>,
}

/// Collects the work of one run of one node.
struct RunWork {
    amounts: [f64; AMOUNTS],
    /// The filter looks at this many rows.
    examined: f64,
    /// The output's expressions are computed for this many rows.
    projected: f64,
}

pub fn of(tree: &PlanTree, end: End) -> Vec<NodeWork> {
    let heaps = tree.root.nodes().into_iter().filter_map(PlanNode::heap).unique_by(|heap| heap.id);
    let unbuffered = (1.0 - tree.buffers / heaps.map(|heap| heap.pages).sum::<f64>().max(1.0)).max(0.0);
    let mut counter = WorkCounter { tree, end, unbuffered, nodes: Vec::new() };
    counter.visit(&tree.root, Demand { runs: 1.0, fresh_runs: 1.0, share: 1.0, is_bounded: false, workers: 0.0 });
    counter.nodes
}

fn misses(bytes: f64) -> f64 {
    (1.0 + bytes / CACHE_BYTES).log2()
}

/// Returns how many of `all` things are hit by so many random draws.
fn distinct(draws: f64, all: f64) -> f64 {
    -all * (-draws / all.max(1.0)).exp_m1()
}

impl Demand {
    fn of_all_rows(self) -> Self {
        Self { share: 1.0, is_bounded: false, ..self }
    }
}

impl RunWork {
    fn add(&mut self, unit: Unit, amount: f64) {
        self.amounts[unit as usize] += amount;
    }
}

impl WorkCounter<'_> {
    fn visit(&mut self, node: &PlanNode, demand: Demand) {
        let rows = node.rows().at(self.end) * demand.share;
        let mut run = RunWork { amounts: [0.0; AMOUNTS], examined: rows, projected: rows };
        self.count(node, demand, &mut run);
        run.add(Unit::Rescan, 1.0);
        for (kind, amount) in run.amounts[Unit::COUNT..].iter_mut().enumerate() {
            *amount = node.filter[kind] * run.examined + node.output[kind] * run.projected;
        }
        for (unit, kind) in [(Unit::GeometryMatch, CallKind::Geometry), (Unit::GeographyMatch, CallKind::Geography)] {
            run.add(unit, node.filter[kind as usize].ceil() * rows + node.output[kind as usize] * run.projected);
        }
        run.amounts = run.amounts.map(|amount| amount * demand.runs);
        run.add(Unit::Startup, 1.0);
        run.add(Unit::SearchStartup, node.searches().iter().filter(|it| it.kind != IndexKind::Btree).count() as f64);
        let expressions = 1.0 + node.filter.iter().chain(&node.output).map(|calls| calls.min(10.0)).sum::<f64>() / 4.0;
        match self.tree.compilation {
            Compilation::None => {}
            Compilation::Plain => run.add(Unit::Compiled, expressions),
            Compilation::Optimized => run.add(Unit::Optimized, expressions),
        }
        let features = self.features(node, demand, rows, run.examined);
        let amounts = run.amounts.map(|amount| amount.clamp(0.0, 1e20) as f32);
        self.nodes.push(NodeWork { kind: (&node.operator).into(), amounts, features });

        for subquery in &node.subqueries {
            let runs = match subquery.runs {
                SubqueryRuns::Once => demand.runs.min(1.0),
                SubqueryRuns::InFilter(share) => demand.runs * run.examined * share,
                SubqueryRuns::InOutput => demand.runs * run.projected,
            };
            let share = if subquery.stops_at_first_row { self.share_for(1.0, &subquery.plan) } else { 1.0 };
            let fresh_runs = if subquery.plan.operator == PlanOperator::Materialize { 1.0 } else { runs };
            self.visit(&subquery.plan, Demand { runs, fresh_runs, share, is_bounded: false, ..demand });
        }
    }

    /// Counts one run of the node, and visits its children.
    fn count(&mut self, node: &PlanNode, demand: Demand, run: &mut RunWork) {
        let input = node.children.iter().map(|child| child.rows().at(self.end)).sum::<f64>();
        let of_children = match &node.operator {
            PlanOperator::SeqScan(heap) => return self.scan(heap, demand, run),
            PlanOperator::IndexScan(heap, search) => return self.scan_by_index(heap, search, false, demand, run),
            PlanOperator::IndexOnlyScan(heap, search) => return self.scan_by_index(heap, search, true, demand, run),
            PlanOperator::BitmapScan(heap, searches, found) => {
                return self.scan_by_bitmap(heap, searches, found.at(self.end), demand, run);
            }
            PlanOperator::StoredScan { rows } => {
                run.examined = rows.at(self.end) * demand.share;
                run.add(Unit::RowReplayed, run.examined);
                return self.store(rows.at(self.end) / demand.runs.max(1.0), node.width, run);
            }
            PlanOperator::OtherScan { rows, cost_in_rows } => {
                run.examined = rows.at(self.end) * demand.share;
                run.add(Unit::CostInRows, *cost_in_rows);
                demand.of_all_rows()
            }
            PlanOperator::NestedLoop(rule) => return self.nested_loop(node, rule, demand, run),
            PlanOperator::HashJoin(rule) => return self.hash_join(node, rule, demand, run),
            PlanOperator::MergeJoin(rule) => {
                let pairs = node.children.iter().map(|child| child.rows().at(self.end)).product::<f64>();
                run.examined = pairs * rule.keys.at(self.end) * demand.share;
                run.add(Unit::MergeRow, input * demand.share);
                run.add(Unit::JoinPair, run.examined);
                Demand { is_bounded: false, ..demand }
            }
            PlanOperator::Sort { keys, is_incremental: true } => {
                /// The server sorts this many rows at a time, or a whole group if that is more.
                const BATCH: f64 = 32.0;
                let rows = (input * demand.share + BATCH).min(input);
                self.sort(*keys, rows, BATCH, node.width, run);
                Demand { share: rows / input.max(f64::MIN_POSITIVE), is_bounded: false, ..demand }
            }
            PlanOperator::Sort { keys, is_incremental: false } => {
                // Of the later rows, ever fewer displace one of those that a bounded sort keeps.
                let kept = if demand.is_bounded { input * demand.share } else { input };
                self.sort(*keys, kept * (1.0 + (input / kept.max(1.0)).max(1.0).ln()), kept, node.width, run);
                run.add(Unit::RowPassed, input);
                run.add(Unit::Comparison, input);
                demand.of_all_rows()
            }
            PlanOperator::HashAggregate(grouping) => {
                let bytes = self.group(grouping, input, run) * (node.width + 2.0 * ROW_OVERHEAD);
                run.add(Unit::HashGroupRow, input * grouping.sets);
                run.add(Unit::HashGroupMiss, input * misses(bytes));
                run.add(Unit::RowSpilled, input * (1.0 - self.tree.hash_mem_bytes / bytes).max(0.0));
                demand.of_all_rows()
            }
            PlanOperator::SortedAggregate(grouping) => {
                self.group(grouping, input * demand.share, run);
                run.add(Unit::RowPassed, input * demand.share);
                Demand { is_bounded: false, ..demand }
            }
            PlanOperator::Window => {
                run.add(Unit::WindowRow, run.examined);
                Demand { is_bounded: false, ..demand }
            }
            PlanOperator::Materialize => {
                let fresh_runs = demand.fresh_runs.min(demand.runs);
                run.add(Unit::RowReplayed, run.examined);
                let share = distinct(demand.share * demand.runs / fresh_runs.max(1e-9), 1.0).max(demand.share);
                self.store(input * share * fresh_runs / demand.runs.max(1e-9), node.width, run);
                Demand { runs: fresh_runs, share, is_bounded: false, ..demand }
            }
            PlanOperator::Memoize { distinct_keys } => {
                let kept = self.tree.hash_mem_bytes / (ROW_OVERHEAD + input * (node.width + ROW_OVERHEAD));
                let evicted = (1.0 - kept / distinct_keys).max(0.0);
                let runs = distinct(demand.runs, *distinct_keys).max(demand.runs * evicted);
                run.add(Unit::MemoizeProbe, 1.0);
                run.add(Unit::HashProbeMiss, misses(runs * (input + 1.0) * (node.width + ROW_OVERHEAD)));
                run.add(Unit::HashInsert, (input + 1.0) * runs / demand.runs.max(1e-9));
                run.add(Unit::RowReplayed, run.examined);
                Demand { runs, ..demand }
            }
            PlanOperator::Limit { rows } => {
                let share = self.share_for(rows * demand.share, &node.children[0]);
                Demand { share, is_bounded: true, ..demand }
            }
            PlanOperator::Gather { workers, .. } => {
                run.add(Unit::Worker, *workers);
                run.add(Unit::RowGathered, run.examined);
                Demand { workers: *workers, ..demand }
            }
            PlanOperator::Append | PlanOperator::Projection => {
                run.examined = input * demand.share;
                run.add(Unit::RowPassed, run.examined);
                demand
            }
        };
        node.children.iter().for_each(|child| self.visit(child, of_children));
    }

    /// Returns the share of a node's run that yields its first `wanted` rows. As a rule the rows that pass are spread
    /// evenly. At worst all that fail come first, and the low end lies halfway there, on a logarithmic scale.
    fn share_for(&self, wanted: f64, node: &PlanNode) -> f64 {
        let rows = node.rows().at(self.end);
        let even = (wanted / rows.max(f64::MIN_POSITIVE)).min(1.0);
        if self.end != End::Low {
            return even;
        }
        let passing = (rows / self.streamed(node)).min(1.0);
        (even * (even * passing + 1.0 - passing)).sqrt()
    }

    /// Returns the rows at the start of the pipeline that ends in this node.
    fn streamed(&self, node: &PlanNode) -> f64 {
        match &node.operator {
            PlanOperator::SeqScan(heap) => heap.rows / heap.divisor,
            PlanOperator::IndexScan(heap, search) | PlanOperator::IndexOnlyScan(heap, search) => {
                heap.rows / heap.divisor * search.scanned.at(self.end)
            }
            PlanOperator::NestedLoop(_) | PlanOperator::HashJoin(_) | PlanOperator::MergeJoin(_) => {
                self.streamed(&node.children[0])
            }
            PlanOperator::Projection => node.children.iter().map(|child| self.streamed(child)).sum(),
            _ => node.rows().at(self.end),
        }
    }

    fn scan(&self, heap: &ScannedTable, demand: Demand, run: &mut RunWork) {
        let share = demand.share / heap.divisor;
        run.examined = heap.rows * share;
        run.add(Unit::SeqRow, run.examined);
        run.add(Unit::SeqPage, heap.pages * share);
        // A scan of a larger table takes only a small ring of buffers, so it leaves the pages unbuffered.
        let unbuffered = if heap.pages > self.tree.buffers / 4.0 { self.unbuffered } else { 0.0 };
        run.add(Unit::SeqPageUnbuffered, heap.pages * share * unbuffered);
        read_columns(heap, run);
    }

    fn search(&self, heap: &ScannedTable, search: &IndexSearch, share: f64, run: &mut RunWork) {
        let entries = (heap.rows * search.scanned.at(self.end)).min(search.entries * search.descents) * share;
        let (descent, entry) = match search.kind {
            IndexKind::Btree => (Unit::BtreeDescent, Unit::BtreeEntry),
            IndexKind::Gist => (Unit::GistDescent, Unit::GistEntry),
            IndexKind::NearestFirst => (Unit::GistDescent, Unit::NearestEntry),
            IndexKind::Gin => (Unit::GinDescent, Unit::GinEntry),
            IndexKind::Brin => return run.add(Unit::BrinPage, heap.pages * search.descents),
        };
        run.add(descent, search.descents);
        run.add(Unit::DescentMiss, search.descents * misses(search.pages * PAGE_BYTES) * (1.0 - search.probe_order));
        run.add(entry, entries);
        run.add(Unit::EntrySkipped, (entries - heap.rows * search.found.at(self.end) * share).max(0.0));
        run.add(Unit::IndexPage, search.pages * entries / search.entries.max(1.0));
    }

    fn scan_by_index(
        &self,
        heap: &ScannedTable,
        search: &IndexSearch,
        is_index_only: bool,
        demand: Demand,
        run: &mut RunWork,
    ) {
        let share = demand.share / heap.divisor;
        self.search(heap, search, share, run);
        run.examined = (heap.rows * search.found.at(self.end) * share).max(run.examined);
        let in_heap = if is_index_only { 1.0 - heap.all_visible } else { 1.0 };
        let visits = self.visits(heap, search, share, run.examined);
        let visits =
            if search.is_in_heap_order { distinct(visits, heap.pages * share.max(1.0 / heap.pages)) } else { visits };
        run.add(Unit::Fetch, run.examined * in_heap);
        self.visit_pages(heap, visits * in_heap, search.probe_order, demand, run);
        if is_index_only { run.add(Unit::IndexOnlyRow, run.examined) } else { read_columns(heap, run) }
    }

    /// Returns how often the page changes while the `found` rows are fetched.
    fn visits(&self, heap: &ScannedTable, search: &IndexSearch, share: f64, found: f64) -> f64 {
        (1.0 + heap.rows * search.leading.at(self.end) * share * search.scatter).min(found)
    }

    fn scan_by_bitmap(
        &self,
        heap: &ScannedTable,
        searches: &[IndexSearch],
        found: f64,
        demand: Demand,
        run: &mut RunWork,
    ) {
        searches.iter().for_each(|search| self.search(heap, search, 1.0, run));
        let found = heap.rows * found;
        let visits = searches.iter().map(|search| self.visits(heap, search, 1.0, found)).sum::<f64>().min(found);
        let is_by_page = searches.iter().all(|search| search.kind == IndexKind::Brin);
        let pages = if is_by_page { heap.pages * found / heap.rows.max(1.0) } else { distinct(visits, heap.pages) };
        // A bitmap that outgrows its memory keeps only pages, all of whose rows are then tested.
        let exact_pages = self.tree.work_mem_bytes / BITMAP_ENTRY_BYTES;
        let lossy = if pages > exact_pages { 1.0 - exact_pages / 2.0 / pages } else { 0.0 };
        let rows = found * (1.0 - lossy) + lossy * pages * heap.rows / heap.pages.max(1.0);
        let share = demand.share / heap.divisor;
        run.examined = (rows * share).max(run.examined);
        run.add(Unit::BitmapRow, run.examined);
        run.add(Unit::BitmapPage, pages * share);
        self.visit_pages(heap, pages * share, searches[0].probe_order, demand, run);
        read_columns(heap, run);
    }

    fn visit_pages(&self, heap: &ScannedTable, visits: f64, probe_order: f64, demand: Demand, run: &mut RunWork) {
        // Look-ups in the table's own order come back to the page that the last one left.
        let at_random = visits - probe_order * visits.min(1.0);
        let touched = distinct(visits * demand.runs, heap.pages);
        run.add(Unit::PageVisit, visits);
        run.add(Unit::PageVisitMiss, at_random * misses(touched * PAGE_BYTES));
        run.add(Unit::PageVisitUnbuffered, at_random * self.unbuffered.min(touched / self.tree.buffers));
    }

    fn nested_loop(&mut self, node: &PlanNode, rule: &JoinRule, demand: Demand, run: &mut RunWork) {
        let [outer, inner] = [&node.children[0], &node.children[1]];
        let (loops, inner_rows) = (outer.rows().at(self.end) * demand.share, inner.rows().at(self.end));
        let share = if rule.is_unique || matches!(rule.kind, JoinKind::Semi { .. }) {
            let matches = inner_rows * node.selectivity.at(self.end);
            let matched = rule.matched(matches);
            let up_to_match = (1.0 / (1.0 + matches.max(1.0))).max(1.0 / inner_rows.max(1.0));
            matched * up_to_match + 1.0 - matched
        } else {
            1.0
        };
        run.examined = loops * inner_rows * share;
        run.add(Unit::LoopPair, run.examined);
        run.add(Unit::ByteReturned, run.projected * node.width);
        self.visit(outer, Demand { is_bounded: false, ..demand });
        let runs = demand.runs * loops;
        self.visit(inner, Demand { runs, fresh_runs: demand.runs, share, is_bounded: false, ..demand });
    }

    fn hash_join(&mut self, node: &PlanNode, rule: &JoinRule, demand: Demand, run: &mut RunWork) {
        let [outer, inner] = [&node.children[0], &node.children[1]];
        let (probes, inserted) = (outer.rows().at(self.end) * demand.share, inner.rows().at(self.end));
        let bytes = inserted * rule.divisor * (inner.width + ROW_OVERHEAD);
        let matches = inserted * rule.divisor * rule.keys.at(self.end);
        let stops_early = matches!(rule.kind, JoinKind::Semi { side: 0, .. });
        let tries = node.selectivity.at(self.end) / rule.keys.at(self.end).max(f64::MIN_POSITIVE);
        run.examined = probes * if stops_early { matches.min(1.0 / tries) } else { matches };
        run.add(Unit::HashInsert, inserted);
        run.add(Unit::HashInsertMiss, inserted * misses(bytes));
        run.add(Unit::ByteStored, inserted * inner.width);
        run.add(Unit::HashProbe, probes);
        run.add(Unit::HashProbeMiss, probes * misses(bytes));
        run.add(Unit::JoinPair, run.examined);
        run.add(Unit::ByteReturned, run.projected * node.width);
        let spilled = (1.0 - self.tree.hash_mem_bytes * rule.divisor / bytes).max(0.0);
        run.add(Unit::RowSpilled, (inserted + probes) * spilled);
        self.visit(outer, Demand { is_bounded: false, ..demand });
        self.visit(inner, demand.of_all_rows());
    }

    /// Counts the sorting of `rows`, of which `held` are in memory together.
    fn sort(&self, keys: Keys, rows: f64, held: f64, width: f64, run: &mut RunWork) {
        let comparisons = rows * held.max(2.0).log2();
        run.add(Unit::SortRow, rows);
        run.add(Unit::Comparison, comparisons * keys.count.min(2.0));
        run.add(Unit::LongComparison, comparisons * keys.long.min(2.0));
        self.store(held, width, run);
    }

    fn store(&self, rows: f64, width: f64, run: &mut RunWork) {
        run.add(Unit::ByteStored, rows * (width + ROW_OVERHEAD));
        if rows * (width + ROW_OVERHEAD) > self.tree.work_mem_bytes {
            run.add(Unit::RowSpilled, rows);
        }
    }

    /// Returns the number of groups.
    fn group(&self, grouping: &Grouping, input: f64, run: &mut RunWork) -> f64 {
        let groups = grouping.groups(input);
        (run.examined, run.projected) = (groups, input * grouping.sets);
        run.add(Unit::GroupKey, input * grouping.keys.count);
        run.add(Unit::LongGroupKey, input * grouping.keys.long);
        run.add(Unit::Group, groups);
        groups
    }

    fn features(&self, node: &PlanNode, demand: Demand, rows: f64, examined: f64) -> [f32; FEATURES] {
        let search = node.searches().first();
        // Each count is capped at about the largest that training can afford, so that no guess is made beyond it.
        let scaled = |count: f64, most: f64| count.min(most).ln_1p() / most.ln_1p();
        let numbers: [f64; NUMBERS] = [
            scaled(rows, 3e6),
            scaled(examined, 3e6),
            scaled(demand.runs, 1e6),
            scaled(node.width, 300.0),
            scaled(node.heap().map_or(0.0, |heap| heap.pages), 5e4),
            search.map_or(0.0, |search| search.scatter),
            search.map_or(0.0, |search| search.probe_order),
            self.unbuffered,
            demand.workers.min(1.0),
            f64::from(demand.share < 1.0),
        ];
        let mut features = [0.0; FEATURES];
        features[OperatorKind::from(&node.operator) as usize] = 1.0;
        if let Some(search) = search {
            features[OperatorKind::COUNT + search.kind as usize] = 1.0;
        }
        features[FEATURES - NUMBERS..].copy_from_slice(&numbers.map(|number| number as f32));
        features
    }
}

fn read_columns(heap: &ScannedTable, run: &mut RunWork) {
    let [filtered, returned] = heap.last_columns;
    run.add(Unit::ColumnRead, run.examined * filtered + run.projected * (returned - filtered).max(0.0));
}
