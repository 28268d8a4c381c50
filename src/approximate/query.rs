//! Represents the query that is to be estimated, as the server's parser understands it.

use approx::Aggregate;
use itertools::Itertools;
use pgrx::pg_sys::{self, Oid};

use crate::pg::node::{Node, Ptr};
use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, catalog, executor, text, version};

const SHAPE: &str = "It takes SELECT with COUNT, SUM and AVG from one table, with WHERE and GROUP BY.";

#[derive(Clone)]
pub struct AggregateQuery {
    pub table: Oid,
    /// The query says ONLY, which leaves out partitions and child tables.
    pub is_only: bool,
    pub filter: Option<Node>,
    /// Each grouping expression has the key that names it in the answer's `groups` column.
    pub groups: Vec<(String, Node)>,
    pub wanted: Vec<AggregateCall>,
}

#[derive(Clone)]
pub struct AggregateCall {
    pub name: String,
    pub aggregate: Aggregate,
    /// `count(*)` has no argument.
    pub argument: Option<Node>,
    pub filter: Option<Node>,
}

fn refusal(what: impl std::fmt::Display) -> Message {
    Message::unsupported(format!("{what} cannot be estimated")).hint(SHAPE)
}

impl AggregateQuery {
    /// Parses the query, and checks the caller's rights on the table and its columns.
    pub fn parse(sql: &str) -> PgResult<Self> {
        let query = executor::analyze(sql);
        let entry = single_table(query)?;
        version::require_query_rights(query);
        let targets = query.list(|it| it.targetList).of_type::<pg_sys::TargetEntry>().collect_vec();
        let expression = |target: Ptr<pg_sys::TargetEntry>| {
            version::ungrouped(query, target.at(|it| it.expr).expect("a target has one").node())
        };
        let alias =
            |target: Ptr<pg_sys::TargetEntry>| target.string(|it| it.resname).map(|name| text::decode(name.to_bytes()));
        let grouped = query
            .list(|it| it.groupClause)
            .of_type::<pg_sys::SortGroupClause>()
            .map(|it| it.tleSortGroupRef)
            .collect_vec();

        let filter = query.at(|it| it.jointree).and_then(|tree| tree.at(|it| it.quals));
        let mut query =
            Self { table: entry.relid, is_only: !entry.inh, filter, groups: Vec::new(), wanted: Vec::new() };
        for &target in &targets {
            let (node, alias) = (expression(target), alias(target).filter(|name| name != "?column?"));
            let printed = || node.deparse(entry.relid);
            if grouped.contains(&target.ressortgroupref) {
                query.groups.push((query.free_key(&alias.unwrap_or_else(printed)), node));
            } else if target.resjunk || query.is_grouped_twice(node) {
            } else if let Some(call) = node.cast::<pg_sys::Aggref>() {
                let function = catalog::function_name(call.aggfnoid);
                query
                    .wanted
                    .push(AggregateCall::of(call, alias.filter(|name| *name != function).unwrap_or_else(printed))?);
            } else {
                return Err(refusal(format!("{}, which is neither one aggregate nor in GROUP BY,", printed())));
            }
        }
        if query.wanted.is_empty() { Err(refusal("a query without an aggregate")) } else { Ok(query) }
    }

    /// Returns a key that no group has yet, and that is short enough to go to a shard as an alias.
    fn free_key(&self, name: &str) -> String {
        const LONGEST: usize = pg_sys::NAMEDATALEN as usize - 1;
        let suffixes = [String::new()].into_iter().chain((2..).map(|number| format!("_{number}")));
        let mut keys = suffixes
            .map(|suffix| text::decode(text::clip(text::encode(name).as_bytes(), LONGEST - suffix.len())) + &suffix);
        keys.find(|key| self.groups.iter().all(|group| group.0 != *key)).unwrap_or_default()
    }

    fn is_grouped_twice(&self, node: Node) -> bool {
        self.groups.iter().any(|group| group.1.equals(node))
    }

    pub fn aggregates(&self) -> Vec<Aggregate> {
        self.wanted.iter().map(|it| it.aggregate).collect()
    }

    pub fn expressions(&self) -> impl Iterator<Item = Node> {
        let in_aggregates = self.wanted.iter().flat_map(|it| [it.argument, it.filter]).flatten();
        self.groups.iter().map(|group| group.1).chain(self.filter).chain(in_aggregates)
    }

    pub fn with_each(&self, change: impl Fn(Node) -> Node) -> Self {
        let wanted = |it: &AggregateCall| AggregateCall {
            argument: it.argument.map(&change),
            filter: it.filter.map(&change),
            ..it.clone()
        };
        Self {
            filter: self.filter.map(&change),
            groups: self.groups.iter().map(|(name, node)| (name.clone(), change(*node))).collect(),
            wanted: self.wanted.iter().map(wanted).collect(),
            ..*self
        }
    }

    /// Returns the sorted attribute numbers of the columns that the query reads.
    pub fn columns(&self) -> Vec<i16> {
        self.expressions().flat_map(Node::variables).map(|it| it.varattno).sorted().dedup().collect()
    }

    /// Returns true if two of the query's groups are the same exactly when their JSON is.
    pub fn has_plain_groups(&self) -> bool {
        self.groups.iter().all(|&(_, node)| {
            let Some(row) = catalog::type_row(catalog::base_type(node.type_oid())) else { return false };
            let is_text = [pg_sys::TEXTOID, pg_sys::VARCHAROID, pg_sys::NAMEOID].contains(&row.oid)
                || row.oid == pg_sys::BPCHAROID && node.type_modifier() >= 0;
            let is_other = catalog::NUMBERS.contains(&row.oid)
                || row.oid == pg_sys::UUIDOID
                || b"BDE".contains(&(row.typcategory as u8));
            is_other || is_text && node.collation() != Oid::INVALID && catalog::is_deterministic(node.collation())
        })
    }

    /// Returns SQL that selects the groups and then the aggregates from `table_name`. If `with_counts` is set, the
    /// number of values in each aggregate follows.
    pub fn sql(&self, table_name: &str, with_counts: bool) -> PgResult<String> {
        sandbox::neutral(pg::current_role(), || {
            let print = |node: Node| node.deparse(self.table);
            let call = |function: &str, it: &AggregateCall| {
                let filter = it.filter.map(|filter| format!(" FILTER (WHERE {})", print(filter))).unwrap_or_default();
                format!("pg_catalog.{function}({}){filter}", it.argument.map_or("*".into(), print))
            };
            let groups =
                self.groups.iter().map(|(name, node)| format!("{} AS {}", print(*node), text::quote_identifier(name)));
            let results = self.wanted.iter().map(|it| call(["count", "sum", "avg"][it.aggregate as usize], it));
            let counts = if with_counts { &self.wanted[..] } else { &[] }.iter().map(|it| call("count", it));
            Ok(format!(
                "SELECT {} FROM {table_name} t WHERE {}{}{}",
                groups.chain(results).chain(counts).join(", "),
                self.filter.map_or("true".into(), print),
                if self.groups.is_empty() { "" } else { " GROUP BY " },
                (1..=self.groups.len()).join(", "),
            ))
        })
    }
}

impl AggregateCall {
    fn of(call: Ptr<pg_sys::Aggref>, name: String) -> PgResult<Self> {
        let function = catalog::function_name(call.aggfnoid);
        let aggregate = match (function.as_str(), call.aggfnoid.to_u32() < pg_sys::FirstNormalObjectId) {
            ("count", true) => Aggregate::Count,
            ("sum", true) => Aggregate::Sum,
            ("avg", true) => Aggregate::Average,
            _ => return Err(refusal(function.to_uppercase())),
        };
        let argument =
            call.list(|it| it.args).of_type::<pg_sys::TargetEntry>().find_map(|it| it.at(|it| it.expr)).map(Ptr::node);
        if !call.aggdistinct.is_null() {
            return Err(refusal(format!("{}(DISTINCT)", function.to_uppercase())));
        }
        if !catalog::NUMBERS.contains(&call.aggtype) {
            return Err(refusal(format!("{} of {}", function.to_uppercase(), catalog::type_name(call.aggtype, -1))));
        }
        Ok(Self { name, aggregate, argument, filter: call.at(|it| it.aggfilter).map(Ptr::node) })
    }
}

fn single_table(query: Ptr<pg_sys::Query>) -> PgResult<Ptr<pg_sys::RangeTblEntry>> {
    let entries = query.list(|it| it.rtable).of_type::<pg_sys::RangeTblEntry>();
    let entries = entries.filter(|&it| version::grouped_expressions(it).next().is_none()).collect_vec();
    let faults = [
        (query.commandType != pg_sys::CmdType::CMD_SELECT, "a statement other than SELECT"),
        (!query.cteList.is_null(), "WITH"),
        (!query.setOperations.is_null(), "UNION, INTERSECT or EXCEPT"),
        (entries.len() > 1, "a join"),
        (query.hasSubLinks || entries.iter().any(|it| it.rtekind == pg_sys::RTEKind::RTE_SUBQUERY), "a subquery"),
        (entries.first().is_none_or(|it| it.rtekind != pg_sys::RTEKind::RTE_RELATION), "a query that reads no table"),
        (entries.iter().any(|it| !it.tablesample.is_null()), "TABLESAMPLE"),
        (query.hasWindowFuncs, "a window function"),
        (query.hasTargetSRFs, "a function that returns a set"),
        (!query.groupingSets.is_null(), "ROLLUP, CUBE or GROUPING SETS"),
        (!query.havingQual.is_null(), "HAVING"),
        (!query.distinctClause.is_null(), "DISTINCT"),
        (!query.limitCount.is_null() || !query.limitOffset.is_null(), "LIMIT or OFFSET"),
    ];
    faults.iter().find(|fault| fault.0).map_or_else(|| Ok(entries[0]), |fault| Err(refusal(fault.1)))
}
