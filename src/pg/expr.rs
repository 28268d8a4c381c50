//! Inspects, builds and rewrites analysed expressions.

use std::ffi::c_void;
use std::ptr::null_mut;

use pgrx::pg_sys::{self, Oid};

use super::node::{Items, Node, Ptr, make_list};
use super::types::ToSql;
use super::{catalog, text};

impl Node {
    /// Reads the text of a `pg_node_tree`, which only the server writes.
    pub fn from_catalog(tree: &str) -> Self {
        // SAFETY: the function only reads the string, and returns a new tree.
        let node = unsafe { Ptr::new(pg_sys::stringToNode(text::encode(tree).as_ptr()).cast()) };
        node.expect("a stored tree is not empty")
    }

    /// Returns a column of the table, over range table entry 1.
    pub fn column(table: Oid, number: i16) -> Self {
        let (mut type_oid, mut modifier, mut collation) = (Oid::INVALID, -1, Oid::INVALID);
        // SAFETY: the look-up raises unless the column exists, and the result is a new node.
        unsafe {
            pg_sys::get_atttypetypmodcoll(table, number, &mut type_oid, &mut modifier, &mut collation);
            Ptr::new(pg_sys::makeVar(1, number, type_oid, modifier, collation, 0)).expect("a node").node()
        }
    }

    pub fn target_entry(self, place: i16) -> Ptr<pg_sys::TargetEntry> {
        // SAFETY: the call returns a new node.
        unsafe { Ptr::new(pg_sys::makeTargetEntry(self.raw().cast(), place, null_mut(), false)) }.expect("a node")
    }

    /// Returns the clauses that all hold, in the form that the server gives an index's predicate.
    pub fn conjuncts(self) -> Items {
        // SAFETY: the server takes the same steps with a stored predicate.
        unsafe { Items::from_raw(pg_sys::make_ands_implicit(pg_sys::canonicalize_qual(self.raw().cast(), false))) }
    }

    pub fn type_oid(self) -> Oid {
        // SAFETY: the call only reads the node.
        unsafe { pg_sys::exprType(self.raw()) }
    }

    pub fn type_modifier(self) -> i32 {
        // SAFETY: the call only reads the node.
        unsafe { pg_sys::exprTypmod(self.raw()) }
    }

    pub fn collation(self) -> Oid {
        // SAFETY: the call only reads the node.
        unsafe { pg_sys::exprCollation(self.raw()) }
    }

    pub fn is_immutable(self) -> bool {
        // SAFETY: the call only reads the node.
        !unsafe { pg_sys::contain_mutable_functions(self.raw()) }
    }

    pub fn is_volatile(self) -> bool {
        // SAFETY: the call only reads the node.
        unsafe { pg_sys::contain_volatile_functions(self.raw()) }
    }

    /// Strips COLLATE and the casts that change no bytes.
    pub fn bare(self) -> Self {
        let relabelled = self.cast::<pg_sys::RelabelType>().and_then(|it| it.at(|it| it.arg));
        let collated = self.cast::<pg_sys::CollateExpr>().and_then(|it| it.at(|it| it.arg));
        relabelled.or(collated).map_or(self, |inner| inner.node().bare())
    }

    /// Folds the constant parts, as the planner does. Folding runs functions.
    pub fn simplified(self) -> Self {
        // SAFETY: the first call returns a new tree, which the second completes in place.
        unsafe {
            let simplified = pg_sys::eval_const_expressions(null_mut(), self.raw());
            pg_sys::fix_opfuncids(simplified);
            Ptr::new(simplified).unwrap_or(self)
        }
    }

    /// Folds what `simplified` does, and the stable functions of constants too.
    pub fn as_of_now(self) -> Self {
        let glob =
            Ptr::allocate(pg_sys::PlannerGlobal { type_: pg_sys::NodeTag::T_PlannerGlobal, ..Default::default() })
                .raw();
        let mut root = pg_sys::PlannerInfo { type_: pg_sys::NodeTag::T_PlannerInfo, glob, ..Default::default() };
        // SAFETY: the call reads only the parameters from the planner's state, and there are none.
        unsafe { Ptr::new(pg_sys::estimate_expression_value(&mut root, self.raw())) }.unwrap_or(self)
    }

    /// The expression must be of a numeric type.
    pub fn to_float(self) -> Self {
        let (context, form) = (pg_sys::CoercionContext::COERCION_EXPLICIT, pg_sys::CoercionForm::COERCE_IMPLICIT_CAST);
        // SAFETY: the parser's state is optional here.
        let cast = unsafe {
            Ptr::new(pg_sys::coerce_to_target_type(
                null_mut(),
                self.raw(),
                self.type_oid(),
                pg_sys::FLOAT8OID,
                -1,
                context,
                form,
                -1,
            ))
        };
        cast.expect("every number casts to float8")
    }

    /// Builds a call of `jsonb_build_object`.
    pub fn json_object(members: &[(String, Self)]) -> Self {
        let (collation, form) = (pg_sys::DEFAULT_COLLATION_OID, pg_sys::CoercionForm::COERCE_EXPLICIT_CALL);
        // SAFETY: each key is a text, and the function takes any arguments.
        unsafe {
            let key = |name: &String| {
                Ptr::new(pg_sys::makeConst(pg_sys::TEXTOID, -1, collation, -1, name.to_sql()?, false, false).cast())
            };
            let arguments = make_list(members.iter().flat_map(|(name, value)| [key(name), Some(*value)]).flatten());
            let function =
                if members.is_empty() { pg_sys::F_JSONB_BUILD_OBJECT_ } else { pg_sys::F_JSONB_BUILD_OBJECT_ANY };
            Ptr::new(
                pg_sys::makeFuncExpr(function.into(), pg_sys::JSONBOID, arguments, Oid::INVALID, collation, form)
                    .cast(),
            )
            .expect("a node")
        }
    }

    pub fn equals(self, other: Self) -> bool {
        // SAFETY: the call only reads the nodes.
        unsafe { pg_sys::equal(self.raw().cast(), other.raw().cast()) }
    }

    /// Returns this node and every node below it, outside subqueries, parents first. The walk does not recurse, because
    /// an error would be caught and raised again at every level.
    pub fn descendants(self) -> Vec<Node> {
        unsafe extern "C-unwind" fn collect(node: *mut pg_sys::Node, found: *mut c_void) -> bool {
            // SAFETY: `found` is the vector below, and the walker passes null or a node.
            unsafe { (*found.cast::<Vec<Node>>()).extend(Ptr::new(node)) };
            false
        }
        let (mut found, mut pending) = (Vec::new(), vec![self]);
        while let Some(node) = pending.pop() {
            found.push(node);
            let (earlier, children) = (pending.len(), (&raw mut pending).cast());
            // SAFETY: the context is the vector of nodes that `collect` expects.
            unsafe {
                pg_sys::ffi::pg_guard_ffi_boundary(|| {
                    super::version::expression_tree_walker(node.raw(), collect, children)
                })
            };
            pending[earlier..].reverse();
        }
        super::check_for_interrupts();
        found
    }

    pub fn variables(self) -> impl Iterator<Item = Ptr<pg_sys::Var>> {
        self.descendants().into_iter().filter_map(Node::cast)
    }

    /// Returns the functions that this one node calls, those behind operators and casts included.
    pub fn own_functions(self) -> Vec<Oid> {
        unsafe extern "C-unwind" fn collect(function: Oid, found: *mut c_void) -> bool {
            // SAFETY: `found` is the vector below.
            unsafe { (*found.cast::<Vec<Oid>>()).push(function) };
            false
        }
        let mut found = Vec::new();
        // SAFETY: the context is the vector of OIDs that `collect` expects.
        unsafe { pg_sys::check_functions_in_node(self.raw(), Some(collect), (&raw mut found).cast()) };
        found
    }

    pub fn functions(self) -> impl Iterator<Item = Oid> {
        self.descendants().into_iter().flat_map(Node::own_functions)
    }

    /// Returns a copy over the range table entry `entry`, with its columns renumbered.
    pub fn moved_to(self, entry: u32, column: impl Fn(i16) -> i16) -> Self {
        let copy = self.copy();
        for variable in copy.variables() {
            let number = column(variable.varattno);
            // SAFETY: the copy is not shared.
            let variable = unsafe { &mut *variable.raw() };
            (variable.varno, variable.varnosyn) = (entry as _, entry);
            (variable.varattno, variable.varattnosyn) = (number, number);
        }
        copy
    }

    /// Returns SQL for an expression over the columns of one table.
    pub fn deparse(self, table: Oid) -> String {
        let own = self.moved_to(1, |column| column);
        // SAFETY: the context describes entry 1, the only one that `own` refers to.
        unsafe {
            let context = pg_sys::deparse_context_for(c"t".as_ptr(), table);
            text::read(pg_sys::deparse_expression(own.raw(), context, false, true)).unwrap_or_default()
        }
    }

    /// Returns what the planner charges for one evaluation.
    pub fn cost_per_row(self) -> f64 {
        let mut cost = pg_sys::QualCost::default();
        // SAFETY: the planner's state is optional here.
        unsafe { pg_sys::cost_qual_eval_node(&mut cost, self.raw(), null_mut()) };
        cost.per_tuple
    }
}

/// Describes an operator or a function with the arguments that it is applied to.
pub struct OperatorCall {
    pub node: Node,
    /// The OID is invalid for a call of a function.
    pub operator: Oid,
    pub function: Oid,
    pub collation: Oid,
    pub arguments: Vec<Node>,
    /// Marks `= ANY (array)`, which is what IN becomes.
    pub over_array: bool,
}

impl OperatorCall {
    pub fn of(node: Node) -> Option<Self> {
        let call = |operator, function, collation, arguments: Items, over_array| {
            Some(Self { node, operator, function, collation, arguments: arguments.collect(), over_array })
        };
        if let Some(it) = node.cast::<pg_sys::OpExpr>() {
            call(it.opno, catalog::operator_function(it.opno), it.inputcollid, it.list(|it| it.args), false)
        } else if let Some(it) = node.cast::<pg_sys::ScalarArrayOpExpr>().filter(|it| it.useOr) {
            call(it.opno, Oid::INVALID, it.inputcollid, it.list(|it| it.args), true)
        } else {
            node.cast::<pg_sys::FuncExpr>()
                .and_then(|it| call(Oid::INVALID, it.funcid, it.inputcollid, it.list(|it| it.args), false))
        }
    }

    pub fn indexable_arguments(&self) -> usize {
        if self.over_array { 1 } else { self.arguments.len() }
    }

    /// Returns the operator that has the argument at `position` on its left.
    pub fn operator_from(&self, position: usize) -> Option<Oid> {
        let is_binary = self.operator != Oid::INVALID && self.arguments.len() == 2;
        is_binary.then(|| if position == 0 { self.operator } else { catalog::commutator(self.operator) })
    }
}

impl Ptr<pg_sys::Const> {
    /// Returns the value as its type prints it, or `None` for NULL.
    pub fn text(self) -> Option<String> {
        // SAFETY: the datum has the constant's type.
        if self.constisnull { None } else { Some(unsafe { text::output(self.consttype, self.constvalue) }) }
    }
}
