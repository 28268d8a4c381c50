//! Hashes a query tree, ignoring constants, parameters and the length of lists of them.
//!
//! Each node hashes to a value of its own, so a cast of a constant, or an array of them, can hash as a constant does.

use pgrx::pg_sys::{self, NodeTag, Oid};

use crate::pg::catalog;
use crate::pg::node::{Node, Ptr};
use crate::pg::version;
use crate::pg::walker::Visitor;

/// Looking at the worker's views is not traffic.
const OWN_TABLES: [&std::ffi::CStr; 2] = [c"stis_log", c"stis_ledger"];

const CONSTANT: u64 = 1;
/// What lies deeper is left out, so that the walk never needs more stack than the planner will.
const DEEPEST: u32 = 100;

struct Walk<'a> {
    /// The hash covers the siblings seen so far.
    hash: u64,
    depth: u32,
    touches_table: bool,
    on_parameter: &'a mut dyn FnMut(Ptr<pg_sys::Param>),
}

/// Returns `None` if the query touches no table that could be indexed.
pub fn of(query: Ptr<pg_sys::Query>, on_parameter: &mut dyn FnMut(Ptr<pg_sys::Param>)) -> Option<u64> {
    let mut walk = Walk { hash: 0, depth: 0, touches_table: false, on_parameter };
    let hash = walk.query(query);
    walk.touches_table.then_some(hash)
}

/// Fingerprints a COPY FROM that is about to run. It raises an error only where the COPY itself would, over the table's
/// schema.
pub fn of_load(table: Ptr<pg_sys::RangeVar>) -> Option<u64> {
    let oid = catalog::find_relation(table);
    let is_traffic = catalog::is_indexable(oid, catalog::relation(oid)?.relkind) && !catalog::is_temporary(oid);
    is_traffic.then(|| mix(NodeTag::T_CopyStmt as u64, oid.to_u32()))
}

fn mix(hash: u64, value: impl Into<u64>) -> u64 {
    (hash.rotate_left(26) ^ value.into()).wrapping_mul(0xf135_7aea_2e62_a9c5)
}

fn mix_bytes(hash: u64, bytes: impl Iterator<Item = u8>) -> u64 {
    bytes.take_while(|&byte| byte != 0).fold(hash, mix)
}

impl Visitor for Walk<'_> {
    fn visit(&mut self, node: Node) {
        let hash = self.hash;
        self.hash = mix(hash, self.node(node));
    }
}

impl Walk<'_> {
    fn node(&mut self, node: Node) -> u64 {
        if let Some(variable) = node.cast::<pg_sys::Var>() {
            return mix(mix(variable.varno as u64, variable.varattno as u16), variable.varlevelsup);
        }
        if node.type_ == NodeTag::T_Const || self.depth >= DEEPEST {
            return CONSTANT;
        }
        self.depth += 1;
        let hash = self.branch(node);
        self.depth -= 1;
        hash
    }

    fn branch(&mut self, node: Node) -> u64 {
        macro_rules! of {
            ($kind:ident, |$it:ident| $value:expr) => {
                node.cast::<pg_sys::$kind>().map_or(0, |$it| $value)
            };
        }
        let detail = match node.type_ {
            NodeTag::T_Query => return of!(Query, |it| self.query(it)),
            NodeTag::T_RangeTblEntry => return of!(RangeTblEntry, |it| self.table(it)),
            NodeTag::T_TargetEntry => {
                return of!(TargetEntry, |it| mix(
                    mix(self.optional(it.at(|it| it.expr)), it.resno as u16),
                    it.ressortgroupref
                ));
            }
            // `IN (1)` is parsed as `= 1`, with an operator that depends on the type of the constant.
            NodeTag::T_OpExpr => return of!(OpExpr, |it| self.children(node, operator_name(it.opno))),
            NodeTag::T_ScalarArrayOpExpr => {
                return of!(ScalarArrayOpExpr, |it| self.children(node, operator_name(it.opno)));
            }
            NodeTag::T_ArrayExpr => return of!(ArrayExpr, |it| self.without_repeats(it.list(|it| it.elements))),
            NodeTag::T_RelabelType => return of!(RelabelType, |it| self.optional(it.at(|it| it.arg))),
            NodeTag::T_CoerceViaIO => {
                return of!(CoerceViaIO, |it| self.cast(it.at(|it| it.arg).map(Ptr::node), it.resulttype));
            }
            NodeTag::T_ArrayCoerceExpr => return of!(ArrayCoerceExpr, |it| self.optional(it.at(|it| it.arg))),
            NodeTag::T_FuncExpr => match node.cast::<pg_sys::FuncExpr>() {
                Some(it)
                    if matches!(
                        it.funcformat,
                        pg_sys::CoercionForm::COERCE_IMPLICIT_CAST | pg_sys::CoercionForm::COERCE_EXPLICIT_CAST
                    ) =>
                {
                    return self.cast(it.list(|it| it.args).next(), it.funcresulttype);
                }
                call => call.map_or(0, |it| it.funcid.to_u32().into()),
            },
            NodeTag::T_BoolExpr => match node.cast::<pg_sys::BoolExpr>() {
                Some(it) if it.boolop == pg_sys::BoolExprType::OR_EXPR => {
                    return self.without_repeats(it.list(|it| it.args));
                }
                other => other.map_or(0, |it| it.boolop.into()),
            },
            NodeTag::T_Param => match node.cast::<pg_sys::Param>() {
                Some(it) if it.paramkind == pg_sys::ParamKind::PARAM_EXTERN => {
                    (self.on_parameter)(it);
                    return CONSTANT;
                }
                other => other.map_or(0, |it| it.paramid as u64),
            },
            NodeTag::T_Aggref => of!(Aggref, |it| it.aggfnoid.to_u32().into()),
            NodeTag::T_WindowFunc => of!(WindowFunc, |it| it.winfnoid.to_u32().into()),
            NodeTag::T_SubLink => of!(SubLink, |it| it.subLinkType.into()),
            NodeTag::T_FieldSelect => of!(FieldSelect, |it| it.fieldnum as u64),
            NodeTag::T_CollateExpr => of!(CollateExpr, |it| it.collOid.to_u32().into()),
            NodeTag::T_RowCompareExpr => of!(RowCompareExpr, |it| version::kind_of_comparison(it).into()),
            NodeTag::T_MinMaxExpr => of!(MinMaxExpr, |it| it.op.into()),
            NodeTag::T_NullTest => of!(NullTest, |it| it.nulltesttype.into()),
            NodeTag::T_BooleanTest => of!(BooleanTest, |it| it.booltesttype.into()),
            NodeTag::T_JoinExpr => of!(JoinExpr, |it| it.jointype.into()),
            NodeTag::T_SetOperationStmt => of!(SetOperationStmt, |it| mix(it.op.into(), it.all)),
            NodeTag::T_MergeAction => of!(MergeAction, |it| it.commandType.into()),
            NodeTag::T_SortGroupClause => {
                of!(SortGroupClause, |it| mix(mix(it.tleSortGroupRef.into(), it.sortop.to_u32()), it.nulls_first))
            }
            _ => 0,
        };
        self.children(node, mix(node.type_ as u64, detail))
    }

    fn children(&mut self, node: Node, seed: u64) -> u64 {
        self.hash = seed;
        self.visit_children(node);
        self.hash
    }

    fn optional(&mut self, node: Option<Ptr<pg_sys::Expr>>) -> u64 {
        node.map_or(0, |node| self.node(node.node()))
    }

    fn cast(&mut self, argument: Option<Node>, result: Oid) -> u64 {
        match argument.map_or(0, |argument| self.node(argument)) {
            CONSTANT => CONSTANT,
            hash => mix(hash, result.to_u32()),
        }
    }

    /// A run of alike items hashes as one of them.
    fn without_repeats(&mut self, items: impl Iterator<Item = Node>) -> u64 {
        let (mut hash, mut last) = (None, None);
        for item in items {
            let next = self.node(item);
            if last.replace(next) != Some(next) {
                hash = Some(hash.map_or(next, |hash| mix(hash, next)));
            }
        }
        hash.unwrap_or(CONSTANT)
    }

    fn query(&mut self, query: Ptr<pg_sys::Query>) -> u64 {
        let mut hash = mix(mix(query.commandType.into(), query.hasForUpdate), query.limitCount.is_null());
        for entry in query.list(|it| it.rtable) {
            hash = mix(hash, self.node(entry));
        }
        self.hash = hash;
        self.visit_clauses(query);
        self.hash
    }

    fn table(&mut self, entry: Ptr<pg_sys::RangeTblEntry>) -> u64 {
        let content = match entry.rtekind {
            pg_sys::RTEKind::RTE_RELATION => {
                let is_own = |name: Ptr<pg_sys::Alias>| {
                    name.string(|it| it.aliasname).is_some_and(|it| OWN_TABLES.contains(&it))
                };
                self.touches_table |=
                    catalog::is_indexable(entry.relid, entry.relkind) && !entry.at(|it| it.eref).is_some_and(is_own);
                let sample = entry.at(|it| it.tablesample.cast::<pg_sys::Expr>());
                mix(mix(table_identity(entry), entry.inh), self.optional(sample))
            }
            pg_sys::RTEKind::RTE_SUBQUERY => entry.at(|it| it.subquery).map_or(0, |query| self.node(query.node())),
            pg_sys::RTEKind::RTE_VALUES => self.without_repeats(entry.list(|it| it.values_lists)),
            pg_sys::RTEKind::RTE_FUNCTION => self.without_repeats(entry.list(|it| it.functions)),
            pg_sys::RTEKind::RTE_TABLEFUNC => self.optional(entry.at(|it| it.tablefunc.cast())),
            _ => self.without_repeats(version::grouped_expressions(entry)),
        };
        mix(content, entry.rtekind)
    }
}

/// A temporary table goes by its name, or each session's copy would fill the store with a new statement.
fn table_identity(entry: Ptr<pg_sys::RangeTblEntry>) -> u64 {
    if catalog::is_temporary_in_this_session(entry.relid)
        && let Some(alias) = entry.at(|it| it.eref)
        && let Some(name) = alias.string(|it| it.aliasname)
    {
        return mix_bytes(0, name.to_bytes().iter().copied());
    }
    entry.relid.to_u32().into()
}

fn operator_name(operator: Oid) -> u64 {
    catalog::with_operator_name(operator, |name| mix_bytes(0, name.data.iter().map(|&byte| byte as u8))).unwrap_or(0)
}
