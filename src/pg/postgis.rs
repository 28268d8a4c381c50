//! Knows what the catalog cannot tell about PostGIS: which of its functions never raise, and what its boxes hold.

use pgrx::pg_sys::{self, Oid};

use super::catalog;
use super::node::Node;

const WGS_84: i32 = 4326;

/// Returns whether this one call has a result for every row, given what is known of its argument.
pub fn is_total(node: Node) -> bool {
    let Some((name, arguments)) = call(node) else { return false };
    match (name.as_str(), &arguments[..]) {
        ("st_point" | "st_makepoint" | "st_setsrid", _) => point_reference(node).is_some(),
        ("st_x" | "st_y", &[point]) => point_reference(point).is_some(),
        // A line can join antipodes, and another reference system can be a projected one.
        ("geography", &[point]) => matches!(point_reference(point), Some(Some(0 | WGS_84))),
        _ => false,
    }
}

/// Returns whether the type is a geography that can be a line of two points. A line between antipodes can be stored,
/// but an index must compute its box, which raises.
pub fn may_lack_a_box(type_oid: Oid, modifier: i32) -> bool {
    let base = catalog::base_type(type_oid);
    let declared = catalog::type_name(base, modifier);
    let Some((_, details)) = declared.rsplit_once("geography") else { return false };
    let is_boxed = ["(Point", "(MultiPoint", "(Polygon", "(MultiPolygon"].iter().any(|kind| details.starts_with(kind));
    is_member(pg_sys::TypeRelationId, base) && !is_boxed
}

/// Returns SQL for the least x and y of a geometry or a geography, and nothing for another type. Each call names its
/// exact types, so no function that someone has added beside PostGIS's can be chosen.
pub fn corner(column: &str, type_oid: Oid) -> Vec<String> {
    let is_spatial = spatial_type(type_oid).is_some() && is_member(pg_sys::TypeRelationId, type_oid);
    let Some(row) = catalog::type_row(type_oid).filter(|_| is_spatial) else {
        return Vec::new();
    };
    let [geometry, bounds, x, y] =
        ["geometry", "box3d", "st_xmin", "st_ymin"].map(|name| catalog::qualified(row.typnamespace, name));
    [x, y].map(|least| format!("{least}({column}::{geometry}::{bounds})")).into()
}

/// Returns `Some` for a geometry or a geography, with whether it is the latter. It goes by the name alone, which is
/// quick.
pub fn spatial_type(type_oid: Oid) -> Option<bool> {
    if catalog::is_built_in(type_oid) {
        return None;
    }
    let name = catalog::name_of(&catalog::type_row(type_oid)?.typname);
    ["geometry", "geography"].iter().position(|it| *it == name).map(|place| place == 1)
}

/// Returns whether the type is the n-dimensional bounding box, which is of varying length and yet small.
pub fn is_box(type_oid: Oid) -> bool {
    catalog::type_row(type_oid).is_some_and(|row| catalog::name_of(&row.typname) == "gidx")
        && is_member(pg_sys::TypeRelationId, type_oid)
}

/// Returns `Some` for an expression that is always a geometry point, with its reference system if that is fixed.
fn point_reference(node: Node) -> Option<Option<i32>> {
    if let Some(column) = node.cast::<pg_sys::Var>() {
        let declared = catalog::type_name(column.vartype, column.vartypmod);
        let details = declared.rsplit_once("geometry(Point")?.1.strip_suffix(')')?;
        let reference = details.split_once(',').and_then(|(_, number)| number.parse().ok());
        return is_member(pg_sys::TypeRelationId, column.vartype).then_some(reference);
    }
    // PostGIS refuses an SRID outside this range, or changes it with a notice.
    let reference = |node: Node| {
        let constant = node.cast::<pg_sys::Const>().filter(|it| it.consttype == pg_sys::INT4OID && !it.constisnull)?;
        Some(constant.constvalue.value() as i32).filter(|number| (0..=998_999).contains(number)).map(Some)
    };
    let (name, arguments) = call(node)?;
    match (name.as_str(), &arguments[..]) {
        ("st_makepoint", _) | ("st_point", [_, _]) => Some(Some(0)),
        ("st_point", &[_, _, number]) => reference(number),
        ("st_setsrid", &[point, number]) => point_reference(point).and(reference(number)),
        _ => None,
    }
}

fn call(node: Node) -> Option<(String, Vec<Node>)> {
    let call = node.cast::<pg_sys::FuncExpr>().filter(|it| is_member(pg_sys::ProcedureRelationId, it.funcid))?;
    Some((catalog::function_name(call.funcid), call.list(|it| it.args).collect()))
}

pub fn is_member(kind: Oid, object: Oid) -> bool {
    !catalog::is_built_in(object) && Some(catalog::extension_of(kind, object)) == catalog::extension(c"postgis")
}
