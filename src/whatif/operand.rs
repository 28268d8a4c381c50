//! Describes columns and expressions as index keys: their SQL, and whether they are safe to advise. The settings must
//! be neutral.

use advisor::{Key, Operand};
use itertools::Itertools;
use pgrx::pg_sys::{self, NodeTag, Oid};

use crate::pg::classes::Fit;
use crate::pg::node::Node;
use crate::pg::{self, catalog, postgis, text, version};

/// These functions are common in index expressions and defined for every input, which tests/test_classes.py tries. That
/// the server calls a function leakproof is not enough: `circle_eq` overflows.
const TOTAL_FUNCTIONS: &[u32] = &[
    pg_sys::F_INT4_INT2,
    pg_sys::F_INT8_INT2,
    pg_sys::F_INT8_INT4,
    pg_sys::F_FLOAT8_INT2,
    pg_sys::F_FLOAT8_INT4,
    pg_sys::F_FLOAT8_INT8,
    pg_sys::F_FLOAT8_FLOAT4,
    pg_sys::F_NUMERIC_INT2,
    pg_sys::F_NUMERIC_INT4,
    pg_sys::F_NUMERIC_INT8,
    pg_sys::F_MD5_TEXT,
    pg_sys::F_TEXTEQ,
    pg_sys::F_LOWER_TEXT,
    pg_sys::F_UPPER_TEXT,
    pg_sys::F_BTRIM_TEXT,
    pg_sys::F_TEXTCAT,
    pg_sys::F_JSONB_OBJECT_FIELD,
    pg_sys::F_JSONB_OBJECT_FIELD_TEXT,
    pg_sys::F_JSONB_EXTRACT_PATH,
    pg_sys::F_JSONB_EXTRACT_PATH_TEXT,
    pg_sys::F_DATE_TIMESTAMP,
];

pub fn describe(expression: Node, table: Oid) -> Operand {
    let names = expression.variables().filter_map(|variable| catalog::column_name(table, variable.varattno));
    let columns = names.unique().map(|name| text::quote_identifier(&name)).collect_vec();
    if let (NodeTag::T_Var, [name]) = (expression.type_, &columns[..]) {
        return Operand::column(name);
    }
    let sql = expression.deparse(table);
    let is_call = expression
        .cast::<pg_sys::FuncExpr>()
        .is_some_and(|it| it.funcformat == pg_sys::CoercionForm::COERCE_EXPLICIT_CALL);
    let has_parentheses = matches!(
        expression.type_,
        NodeTag::T_OpExpr
            | NodeTag::T_ScalarArrayOpExpr
            | NodeTag::T_BoolExpr
            | NodeTag::T_NullTest
            | NodeTag::T_BooleanTest
    );
    Operand {
        sql: if is_call || has_parentheses { sql.into() } else { format!("({sql})").into() },
        columns: columns.into_iter().map(Into::into).collect(),
        may_raise: !expression.descendants().into_iter().all(is_total),
    }
}

/// Returns true if this one node, apart from its children, has a result for every row.
pub fn is_total(node: Node) -> bool {
    let is_always = |function: Oid| TOTAL_FUNCTIONS.contains(&function.to_u32());
    // A nested array raises an error unless the arrays inside it agree in length.
    let is_nested_array = node.cast::<pg_sys::ArrayExpr>().is_some_and(|it| it.multidims);
    !is_nested_array && node.own_functions().into_iter().all(is_always) || postgis::is_total(node)
}

/// Makes an ascending key that compares under `collation`.
pub fn key(operand: Operand, expression: Node, fit: &Fit, collation: Oid) -> Key {
    let own = expression.collation();
    let is_other = collation != own && collation != Oid::INVALID && own != Oid::INVALID;
    Key {
        collation: is_other.then(|| catalog::collation_name(collation).into()),
        class: (!fit.is_default).then(|| fit.class.name.clone()),
        ..Key::plain(operand)
    }
}

/// Returns the most bytes that the expression's type or length limit allows.
pub fn largest_size(expression: Node) -> Option<u32> {
    catalog::largest_size(expression.type_oid(), expression.type_modifier())
}

/// Returns true if the current role's statement may put this expression into advice.
///
/// An index runs its functions as the table's owner, so they must be that owner's or a superuser's. A constant such as
/// a place or a moment belongs to one call, and has no business in the catalog.
pub fn is_advisable(expression: Node, table: Oid) -> bool {
    let Some(owner) = catalog::relation(table).map(|row| row.relowner) else { return false };
    let is_trusted = |function| {
        let author = catalog::function_owner(function);
        author.is_some_and(|author| catalog::has_rights_of(author, owner))
            && version::may_execute(function, pg::current_role())
    };
    let is_fit = |node: Node| match node.type_ {
        NodeTag::T_Var => node.cast::<pg_sys::Var>().is_some_and(|it| it.varattno > 0 && it.varlevelsup == 0),
        NodeTag::T_Const => is_structural(node),
        NodeTag::T_FuncExpr
        | NodeTag::T_OpExpr
        | NodeTag::T_NullIfExpr
        | NodeTag::T_CoerceViaIO
        | NodeTag::T_RelabelType
        | NodeTag::T_CoalesceExpr
        | NodeTag::T_FieldSelect
        | NodeTag::T_SubscriptingRef
        | NodeTag::T_ArrayExpr
        | NodeTag::T_ArrayCoerceExpr
        | NodeTag::T_CaseTestExpr
        | NodeTag::T_List => node.own_functions().into_iter().all(is_trusted),
        _ => false,
    };
    expression.descendants().into_iter().all(is_fit) && expression.is_immutable()
}

/// Returns true for a round number, and for the types of constant that name a field, a unit, a length or a
/// configuration.
fn is_structural(constant: Node) -> bool {
    let kinds = [pg_sys::BOOLOID, pg_sys::INT4OID, pg_sys::TEXTOID, pg_sys::TEXTARRAYOID, pg_sys::REGCONFIGOID];
    let units = [pg_sys::VARCHAROID, pg_sys::CHAROID, pg_sys::INTERVALOID];
    kinds.iter().chain(&units).any(|&kind| kind == constant.type_oid()) || is_round_number(constant)
}

/// A round number has at most two significant digits, like a limit that somebody chose.
pub fn is_round_number(node: Node) -> bool {
    let number = node.cast::<pg_sys::Const>().filter(|it| catalog::NUMBERS.contains(&it.consttype));
    number.and_then(|it| it.text()).is_some_and(|text| text.replace(['-', '.'], "").trim_matches('0').len() <= 2)
}
