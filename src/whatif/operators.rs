//! Describes the planner's chosen path as a tree of operators, which `prediction` turns into a time.

use std::cell::{Cell, RefCell};

use itertools::Itertools;
use pgrx::pg_sys::{self, AggStrategy, JoinType, NodeTag, Path, PlannerInfo, SubLinkType, UniquePathMethod};
use prediction::Uncertain;
use prediction::plan::{
    Compilation, Grouping, JoinKind, JoinRule, Keys, PlanNode, PlanOperator, PlanTree, Subquery, SubqueryRuns,
};

use super::calls;
use super::counting::RowCounter;
use super::selectivity::Selectivities;
use crate::pg::catalog;
use crate::pg::expr::OperatorCall;
use crate::pg::node::{Items, Node, Ptr};
use crate::pg::path::{self, ClauseInfo, ExecutorSettings};

/// A subquery is described again for each partition that it filters. Past this many nodes, only its cost is.
const MOST_NODES: usize = 10_000;

/// Walks the paths of one query level.
#[derive(Clone, Copy)]
pub(super) struct PathReader<'a> {
    pub root: Ptr<PlannerInfo>,
    counter: Option<&'a RefCell<RowCounter>>,
    pub settings: &'a ExecutorSettings,
    /// Holds the rows of each WITH query so far, under the name that EXPLAIN gives its plan.
    pub with_queries: &'a RefCell<Vec<(Vec<u8>, Uncertain)>>,
    nodes: &'a Cell<usize>,
}

/// `root` is the outermost query's state, once it has its final paths.
pub fn describe(root: Ptr<PlannerInfo>, is_cursor: bool, counter: Option<&RefCell<RowCounter>>) -> Option<PlanTree> {
    let (best, settings) = (root.best_path(is_cursor)?, ExecutorSettings::read());
    let reader =
        PathReader { root, counter, settings: &settings, with_queries: &RefCell::default(), nodes: &Cell::new(0) };
    let cost = best.total_cost
        + root.list(|it| it.init_plans).of_type::<pg_sys::SubPlan>().map(|it| it.startup_cost).sum::<f64>();
    Some(PlanTree {
        root: reader.query(root, best),
        work_mem_bytes: settings.work_mem_bytes,
        hash_mem_bytes: settings.hash_mem_bytes,
        buffers: settings.buffers,
        compilation: match settings.jit_costs.map(|threshold| cost > threshold) {
            [false, _] => Compilation::None,
            [true, false] => Compilation::Plain,
            [true, true] => Compilation::Optimized,
        },
    })
}

pub(super) fn clauses(list: Items) -> Vec<ClauseInfo> {
    list.of_type::<pg_sys::RestrictInfo>().filter(|it| !it.pseudoconstant).collect()
}

impl<'a> PathReader<'a> {
    pub fn selectivities(self) -> Selectivities<'a> {
        Selectivities { root: self.root, counter: self.counter }
    }

    /// Describes a query level, with the subqueries that it runs once.
    pub fn query(self, root: Ptr<PlannerInfo>, path: Ptr<Path>) -> PlanNode {
        let reader = Self { root, ..self };
        let describe = |subplan: Ptr<pg_sys::SubPlan>| {
            let subquery = reader.subquery(subplan, SubqueryRuns::Once)?;
            let name = subplan.string(|it| it.plan_name)?.to_bytes().into();
            self.with_queries.borrow_mut().push((name, subquery.plan.rows()));
            Some(subquery)
        };
        let once = root.list(|it| it.init_plans).of_type().filter_map(describe).collect_vec();
        let mut node = reader.node(path);
        node.subqueries.extend(once);
        node
    }

    fn subquery(self, subplan: Ptr<pg_sys::SubPlan>, runs: SubqueryRuns) -> Option<Subquery> {
        let (root, path) = self.root.subquery(subplan)?;
        let mut plan = if self.nodes.get() < MOST_NODES { self.query(root, path) } else { self.by_cost(path) };
        // The result of a subquery without parameters is kept: in a hash table, or as rows that are read again.
        if subplan.parParam.is_null() && !subplan.useHashTable && runs != SubqueryRuns::Once {
            plan = PlanNode::new(PlanOperator::Materialize, vec![plan], path.width());
        }
        Some(Subquery {
            plan,
            runs: if subplan.useHashTable { SubqueryRuns::Once } else { runs },
            stops_at_first_row: subplan.subLinkType == SubLinkType::EXISTS_SUBLINK,
        })
    }

    fn node(self, path: Ptr<Path>) -> PlanNode {
        path::check_stack_depth();
        self.nodes.update(|nodes| nodes + 1);
        let mut node = if let Some(join) = path.cast() {
            self.join(join)
        } else if let Some(extremes) = path.cast::<pg_sys::MinMaxAggPath>() {
            self.extremes(extremes)
        } else if path.inputs().is_empty() || path.pathtype == NodeTag::T_SubqueryScan {
            self.scan(path)
        } else {
            self.upper(path)
        };
        if node.operator != PlanOperator::Append {
            self.add_output(&mut node, path);
        }
        node
    }

    /// Describes a path of which only the planner's estimates are known.
    pub fn by_cost(self, path: Ptr<Path>) -> PlanNode {
        let (rows, cost_in_rows) = (Uncertain::exact(path.rows), path.total_cost / self.settings.row_cost);
        PlanNode::new(PlanOperator::OtherScan { rows, cost_in_rows }, Vec::new(), path.width())
    }

    fn add_output(self, node: &mut PlanNode, path: Ptr<Path>) {
        let computed = |path: Ptr<Path>| path.outputs().filter(|it| it.type_ != NodeTag::T_Var);
        let handed_on = path.inputs().into_iter().flat_map(computed).collect_vec();
        let mut own = computed(path).filter(|&it| !handed_on.iter().any(|other| other.equals(it))).collect_vec();
        if matches!(node.operator, PlanOperator::HashAggregate(_) | PlanOperator::SortedAggregate(_)) {
            // Only the aggregates see every row of the input. The rest is computed for each group, as a filter is.
            self.add_filter(node, own.iter().map(|&it| (it, 1.0)), path.rows);
            own = own.into_iter().flat_map(Node::descendants).filter(|it| it.type_ == NodeTag::T_Aggref).collect();
        }
        for expression in own {
            let subplans = calls::count(expression, 1.0, path.rows, &mut node.output);
            node.subqueries.extend(subplans.into_iter().filter_map(|it| self.subquery(it, SubqueryRuns::InOutput)));
        }
    }

    /// Gives the node its filter. Each condition comes with its selectivity, and sees what the cheaper ones passed.
    pub fn add_filter(self, node: &mut PlanNode, conditions: impl Iterator<Item = (Node, f64)>, rows: f64) {
        let by_cost = conditions.map(|it| (it.0.cost_per_row(), it)).sorted_by(|a, b| a.0.total_cmp(&b.0));
        let mut reached = 1.0;
        for (_, (condition, selectivity)) in by_cost {
            let subplans = calls::count(condition, reached, rows, &mut node.filter);
            let runs = SubqueryRuns::InFilter(reached);
            node.subqueries.extend(subplans.into_iter().filter_map(|it| self.subquery(it, runs)));
            reached *= selectivity;
        }
    }

    fn join(self, join: Ptr<pg_sys::JoinPath>) -> PlanNode {
        let path = join.cast::<Path>().expect("a join is a path");
        let inputs = path.inputs();
        let mut children = inputs.iter().map(|&input| self.node(input)).collect_vec();
        let kind = match join.jointype {
            JoinType::JOIN_LEFT => JoinKind::Outer([true, false]),
            JoinType::JOIN_RIGHT => JoinKind::Outer([false, true]),
            JoinType::JOIN_FULL => JoinKind::Outer([true, true]),
            other => match crate::pg::version::semi_join(other) {
                Some((side, is_anti)) => JoinKind::Semi { side, is_anti },
                None => JoinKind::Inner,
            },
        };
        let all = clauses(join.list(|it| it.joinrestrictinfo));
        let is_applied_afterwards = |it: &ClauseInfo| matches!(kind, JoinKind::Outer(_)) && it.is_pushed_down;
        let (afterwards, matching): (Vec<_>, Vec<_>) = all.iter().copied().partition(is_applied_afterwards);
        let (merge, hash) = (join.cast::<pg_sys::MergePath>(), join.cast::<pg_sys::HashPath>());
        let keys =
            merge.map(|it| it.list(|it| it.path_mergeclauses)).or(hash.map(|it| it.list(|it| it.path_hashclauses)));
        let keys = keys.map_or(Vec::new(), clauses);
        let estimates = self.selectivities();
        let selectivity = estimates.of_joins(&matching, None);
        let side = if let JoinKind::Semi { side, .. } = kind { side } else { 0 };
        let rule = JoinRule {
            kind,
            is_unique: join.inner_unique,
            keys: if keys.len() == matching.len() { selectivity } else { estimates.of_joins(&keys, None) },
            afterwards: estimates.of_joins(&afterwards, None),
            planned_share: (path.rows / inputs[side].rows.max(1.0)).min(1.0),
            divisor: if path.parallel_aware { inputs[1].parallel_divisor() } else { 1.0 },
        };
        children =
            children.into_iter().zip(&inputs).map(|(child, &input)| self.with_keys(child, input, &keys)).collect();
        if let Some(merge) = merge {
            let orders = [merge.list(|it| it.outersortkeys), merge.list(|it| it.innersortkeys)];
            let sorted = |(child, order): (PlanNode, Items)| match sort_keys(order) {
                keys if keys.count == 0.0 => child,
                keys => PlanNode {
                    width: child.width,
                    ..PlanNode::new(PlanOperator::Sort { keys, is_incremental: false }, vec![child], 0.0)
                },
            };
            children = children.into_iter().zip(orders).map(sorted).collect();
        }
        let operator = match path.pathtype {
            NodeTag::T_MergeJoin => PlanOperator::MergeJoin(rule),
            NodeTag::T_HashJoin => PlanOperator::HashJoin(rule),
            _ => PlanOperator::NestedLoop(rule),
        };
        let mut node = PlanNode { selectivity, ..PlanNode::new(operator, children, path.width()) };
        let filter = all.into_iter().filter(|it| keys.iter().all(|key| key.raw() != it.raw()));
        self.add_filter(&mut node, filter.map(|it| (it.expression(), self.root.pair_selectivity(it))), path.rows);
        node
    }

    /// A join computes its hash or merge keys for each row of an input, subqueries included.
    fn with_keys(self, child: PlanNode, input: Ptr<Path>, keys: &[ClauseInfo]) -> PlanNode {
        let own = input.at(|it| it.parent).and_then(|it| it.at(|it| it.relids));
        let is_own = |column: Ptr<pg_sys::Var>| own.is_some_and(|own| own.members().contains(&column.varno));
        let sides = keys.iter().filter_map(|key| OperatorCall::of(key.expression())).flat_map(|call| call.arguments);
        let computed = sides.filter(|it| it.bare().type_ != NodeTag::T_Var && it.variables().all(is_own)).collect_vec();
        if computed.is_empty() {
            return child;
        }
        let mut node = PlanNode::new(PlanOperator::Projection, vec![child], input.width());
        self.add_filter(&mut node, computed.into_iter().map(|it| (it, 1.0)), input.rows);
        node
    }

    /// Describes `min` and `max` where each reads the first row of an index.
    fn extremes(self, path: Ptr<pg_sys::MinMaxAggPath>) -> PlanNode {
        let first_row = |aggregate: Ptr<pg_sys::MinMaxAggInfo>| {
            let input = self.query(aggregate.at(|it| it.subroot)?, aggregate.at(|it| it.path)?);
            Some(PlanNode::new(PlanOperator::Limit { rows: 1.0 }, vec![input], 0.0))
        };
        let inputs = path.list(|it| it.mmaggregates).of_type().filter_map(first_row).collect();
        let grouping = Grouping { keys: Keys::default(), planned_groups: 1.0, planned_input: 1.0, sets: 1.0 };
        PlanNode::new(PlanOperator::SortedAggregate(grouping), inputs, 0.0)
    }

    /// Describes a node that is neither a scan nor a join.
    fn upper(self, path: Ptr<Path>) -> PlanNode {
        let inputs = path.inputs();
        let mut children = inputs.iter().map(|&input| self.node(input)).collect_vec();
        let planned_input = inputs.iter().map(|it| it.rows).sum::<f64>().max(1.0);
        let mut selectivity = Uncertain::ONE;
        let mut having = Items::of(None);
        let mut grouping =
            Grouping { keys: keys_of(path.outputs()), planned_groups: path.rows, planned_input, sets: 1.0 };
        let by_strategy = |strategy, grouping| match strategy {
            AggStrategy::AGG_PLAIN | AggStrategy::AGG_SORTED => PlanOperator::SortedAggregate(grouping),
            _ => PlanOperator::HashAggregate(grouping),
        };
        let operator = if let Some(aggregate) = path.cast::<pg_sys::AggPath>() {
            (grouping.keys, having) =
                (self.group_keys(aggregate.list(|it| it.groupClause)), aggregate.list(|it| it.qual));
            grouping.planned_groups = aggregate.numGroups;
            by_strategy(aggregate.aggstrategy, grouping)
        } else if let Some(sets) = path.cast::<pg_sys::GroupingSetsPath>() {
            let rollups = sets.list(|it| it.rollups).of_type::<pg_sys::RollupData>();
            grouping.keys = self.group_keys(rollups.clone().flat_map(|it| it.list(|it| it.groupClause)));
            grouping.sets = rollups.clone().filter_map(|it| it.at(|it| it.gsets)).map(|it| f64::from(it.length)).sum();
            (grouping.planned_groups, having) = (rollups.map(|it| it.numGroups).sum(), sets.list(|it| it.qual));
            by_strategy(sets.aggstrategy, grouping)
        } else if let Some(unique) = path.cast::<pg_sys::UniquePath>() {
            grouping.keys = keys_of(unique.list(|it| it.uniq_exprs));
            match unique.umethod {
                UniquePathMethod::UNIQUE_PATH_NOOP => PlanOperator::Projection,
                UniquePathMethod::UNIQUE_PATH_HASH => PlanOperator::HashAggregate(grouping),
                _ => {
                    let sort = PlanOperator::Sort { keys: grouping.keys, is_incremental: false };
                    children = vec![PlanNode::new(sort, children, path.width())];
                    PlanOperator::SortedAggregate(grouping)
                }
            }
        } else if let Some(cache) = path.cast::<pg_sys::MemoizePath>() {
            // The planner's count of calls may be far too low, so the keys are counted for any number of them.
            PlanOperator::Memoize { distinct_keys: self.root.distinct_values(cache.list(|it| it.param_exprs), 1e15) }
        } else {
            match path.pathtype {
                NodeTag::T_Sort | NodeTag::T_IncrementalSort => PlanOperator::Sort {
                    keys: sort_keys(path.list(|it| it.pathkeys)),
                    is_incremental: path.pathtype == NodeTag::T_IncrementalSort,
                },
                NodeTag::T_Group | NodeTag::T_Unique => PlanOperator::SortedAggregate(grouping),
                NodeTag::T_SetOp => PlanOperator::HashAggregate(grouping),
                NodeTag::T_WindowAgg => PlanOperator::Window,
                NodeTag::T_Material => PlanOperator::Materialize,
                NodeTag::T_Limit => PlanOperator::Limit { rows: self.limit().unwrap_or(path.rows) },
                NodeTag::T_Append | NodeTag::T_MergeAppend => {
                    // The processes spread over the partitions, whether or not they share any one of them.
                    for heap in children.iter_mut().filter(|_| path.parallel_aware).filter_map(PlanNode::heap_mut) {
                        heap.divisor = path.parallel_divisor();
                    }
                    PlanOperator::Append
                }
                NodeTag::T_Gather | NodeTag::T_GatherMerge => PlanOperator::Gather {
                    workers: inputs[0].parallel_workers.into(),
                    divisor: inputs[0].parallel_divisor(),
                },
                NodeTag::T_RecursiveUnion => {
                    /// The planner takes a recursion to go this deep.
                    const DEPTH: f64 = 10.0;
                    let step = children.pop().map(|plan| Subquery {
                        plan,
                        runs: SubqueryRuns::InFilter(DEPTH / inputs[0].rows),
                        stops_at_first_row: false,
                    });
                    let selectivity = Uncertain::exact(path.rows / inputs[0].rows.max(1.0));
                    return PlanNode {
                        selectivity,
                        subqueries: step.into_iter().collect(),
                        ..PlanNode::new(PlanOperator::Projection, children, path.width())
                    };
                }
                other => {
                    if other == NodeTag::T_ProjectSet {
                        selectivity = Uncertain::exact(path.rows / planned_input);
                    }
                    PlanOperator::Projection
                }
            }
        };
        if having.clone().next().is_some() {
            selectivity = Uncertain::estimated((path.rows / grouping.planned_groups.max(1.0)).min(1.0), 1.0);
        }
        let mut node = PlanNode { selectivity, ..PlanNode::new(operator, children, path.width()) };
        self.add_filter(&mut node, having.map(|it| (it, 1.0)), path.rows);
        node
    }

    /// Returns the rows that LIMIT and OFFSET read, if both are known.
    fn limit(self) -> Option<f64> {
        let query = self.root.at(|it| it.parse)?;
        let value = |node: Node| {
            let constant = node.cast::<pg_sys::Const>().filter(|it| !it.constisnull)?;
            Some(constant.constvalue.value() as i64 as f64)
        };
        let skipped = query.at(|it| it.limitOffset).and_then(value).unwrap_or(0.0);
        Some((skipped + value(query.at(|it| it.limitCount)?)?).max(1.0))
    }

    fn group_keys(self, clauses: impl Iterator<Item = Node>) -> Keys {
        let numbers =
            clauses.filter_map(Node::cast::<pg_sys::SortGroupClause>).map(|it| it.tleSortGroupRef).collect_vec();
        let targets = self.root.list(|it| it.processed_tlist).of_type::<pg_sys::TargetEntry>();
        let keys = targets.filter(|it| numbers.contains(&it.ressortgroupref)).filter_map(|it| it.at(|it| it.expr));
        Keys { count: numbers.len() as f64, ..keys_of(keys.map(Ptr::node)) }
    }
}

fn keys_of(expressions: impl Iterator<Item = Node>) -> Keys {
    let add = |keys: Keys, it: Node| Keys {
        count: keys.count + 1.0,
        long: keys.long + f64::from(catalog::type_length(it.type_oid()) < 0),
    };
    expressions.fold(Keys::default(), add)
}

fn sort_keys(order: Items) -> Keys {
    let expression = |key: Ptr<pg_sys::PathKey>| {
        let mut members = key.at(|it| it.pk_eclass)?.list(|it| it.ec_members).of_type::<pg_sys::EquivalenceMember>();
        Some(members.next()?.at(|it| it.em_expr)?.node())
    };
    keys_of(order.of_type().filter_map(expression))
}
