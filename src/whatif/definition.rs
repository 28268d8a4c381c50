//! Resolves a CREATE INDEX text against the catalog, and refuses it where the server would.
//!
//! Texts from users, from the advisor and from existing indexes all come this way.

use advisor::{Index, Key, Method, Operand};
use itertools::Itertools;
use pgrx::PgSqlErrorCode::*;
use pgrx::pg_sys::{self, Oid, SortByDir, SortByNulls};

use super::{Hazard, operand, stored};
use crate::pg::classes::{self, Class, Classes};
use crate::pg::node::{Memory, Node, Ptr};
use crate::pg::report::Message;
use crate::pg::sandbox::{self, PgResult};
use crate::pg::support::{self, ClassOptions};
use crate::pg::{catalog, parser, spi, text};

pub struct Definition {
    pub table: Oid,
    pub name: Option<String>,
    pub method: Method,
    pub routine: pg_sys::IndexAmRoutine,
    pub unique: bool,
    /// The keys come first, then the included columns.
    pub columns: Vec<Column>,
    pub predicate: Vec<Node>,
    pub options: Options,
    /// Describes the same index in the advisor's terms.
    pub index: Index,
    pub hazards: Vec<Hazard>,
}

pub struct Column {
    /// The expression's variables refer to range table entry 1.
    pub expression: Node,
    pub operand: Operand,
    pub type_oid: Oid,
    pub collation: Oid,
    /// An included column has no operator class.
    pub class: Option<Class>,
    pub class_options: ClassOptions,
    pub descending: bool,
    pub nulls_first: bool,
    pub can_return: bool,
    /// The index stores at most this many bytes for a value. `None` means that nothing limits the size.
    pub largest_bytes: Option<u32>,
}

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub fill_percent: Option<u32>,
    pub range_pages: Option<u32>,
    pub deduplicates: bool,
}

impl Definition {
    /// Must run inside a sandbox, whose settings it leaves neutral. If `table` is given, the table's name in the text
    /// is not looked up.
    pub fn resolve(sql: &str, table: Option<Oid>, classes: &Classes, memory: &Memory) -> PgResult<Self> {
        let sql = text::encode(sql);
        let parsed = parser::parse(&sql, pg_sys::RawParseMode::RAW_PARSE_DEFAULT).exactly_one().ok();
        let parsed = parsed.and_then(|raw| raw.at(|it| it.stmt)?.cast::<pg_sys::IndexStmt>());
        let parsed =
            parsed.ok_or_else(|| Message::new(ERRCODE_SYNTAX_ERROR, "it is not one CREATE INDEX statement"))?;
        let table = lock_table(parsed, table)?;
        let statement = parsed.transformed(table, &sql);
        let (method, routine) = access_method(statement)?;

        let keys = statement.list(|it| it.indexParams).of_type().map(|element| (element, true));
        let elements =
            keys.chain(statement.list(|it| it.indexIncludingParams).of_type().map(|element| (element, false)));
        let resolver = Resolver { table, method, routine, classes, memory };
        let mut columns =
            elements.map(|(element, is_key)| resolver.column(element, is_key)).collect::<PgResult<Vec<_>>>()?;
        let predicate =
            statement.at(|it| it.whereClause).map(|clause| conjuncts(clause, memory)).transpose()?.unwrap_or_default();
        let options = options(statement, routine, &columns, method);

        sandbox::use_neutral_settings();
        for column in &mut columns {
            column.operand = operand::describe(column.expression.bare(), table);
        }
        let keys = columns.iter().filter_map(|column| column.key(classes)).collect_vec();
        let index = Index::new(table.to_u32(), method, &keys)
            .including(columns[keys.len()..].iter().map(|column| &column.operand))
            .restricted_to(predicate.iter().map(|&clause| operand::describe(clause, table)));
        let name = statement.string(|it| it.idxname).map(|name| text::decode(name.to_bytes()));
        let unique = statement.unique;
        let hazards = Vec::new();
        let resolved = Self { table, name, method, routine, unique, columns, predicate, options, index, hazards };
        Ok(Self { hazards: resolved.find_hazards(classes), ..resolved })
    }

    /// Resolves the definition of an existing index. Must run inside a sandbox that is neutral and the table owner's:
    /// resolving folds constants, which runs functions that the owner chose.
    pub fn of_index(index: Oid, table: Oid, classes: &Classes, memory: &Memory) -> PgResult<Self> {
        let sql: Option<String> = spi::single("SELECT pg_get_indexdef($1)", &[&index]);
        Self::resolve(&sql.unwrap_or_default(), Some(table), classes, memory)
    }

    /// Resolves one of the advisor's candidates. Like `resolve`, it must run inside a sandbox.
    pub fn of(index: &Index, table: Oid, classes: &Classes, memory: &Memory) -> PgResult<Self> {
        Self::resolve(&format!("CREATE INDEX ON candidate {}", index.definition()), Some(table), classes, memory)
    }

    /// Returns true if no row can be too large for the index.
    pub fn is_bounded(&self) -> bool {
        const HEADER_OR_PADDING: u64 = 8;
        let total: Option<u64> =
            self.columns.iter().map(|column| Some(u64::from(column.largest_bytes?) + HEADER_OR_PADDING)).sum();
        total.is_some_and(|total| total + HEADER_OR_PADDING <= advisor::size::LARGEST_BTREE_TUPLE.into())
    }

    pub fn keys(&self) -> impl Iterator<Item = (&Column, &Class)> {
        self.columns.iter().filter_map(|column| Some((column, column.class.as_ref()?)))
    }
}

impl Column {
    fn key(&self, classes: &Classes) -> Option<Key> {
        let class = self.class.as_ref()?;
        let expression = self.expression.bare();
        let fitting = classes.fitting(expression.type_oid());
        let fit = fitting.iter().find(|fit| fit.class.family == class.family).cloned();
        let fit = fit.unwrap_or_else(|| classes::Fit {
            class: class.clone(),
            is_default: false,
            soundness: classes.soundness(class, self.type_oid),
        });
        let key = operand::key(self.operand.clone(), expression, &fit, self.collation);
        Some(Key { descending: self.descending, nulls_first: self.nulls_first, ..key })
    }
}

fn lock_table(statement: Ptr<pg_sys::IndexStmt>, known: Option<Oid>) -> PgResult<Oid> {
    let table = known.unwrap_or_else(|| catalog::lock_named(statement.at(|it| it.relation).expect("it names a table")));
    catalog::lock(table);
    let row =
        catalog::relation(table).ok_or_else(|| Message::new(ERRCODE_UNDEFINED_TABLE, "its table has been dropped"))?;
    if !catalog::is_indexable(table, row.relkind) {
        let fault = format!("\"{}\" is not a user's table or materialized view", catalog::name_of(&row.relname));
        return Err(Message::new(ERRCODE_WRONG_OBJECT_TYPE, fault));
    }
    Ok(table)
}

fn access_method(statement: Ptr<pg_sys::IndexStmt>) -> PgResult<(Method, pg_sys::IndexAmRoutine)> {
    let (oid, routine) = statement.access_method();
    let Some(method) = Method::ALL.into_iter().find(|&method| classes::method_oid(method) == oid) else {
        let known = Method::ALL.map(Method::name).join(", ");
        return Err(Message::unsupported("its access method cannot be priced").hint(format!("Use one of {known}.")));
    };
    let keys = statement.list(|it| it.indexParams).count();
    let included = statement.list(|it| it.indexIncludingParams).count();
    let lacks = [
        (statement.unique && !routine.amcanunique, "unique indexes"),
        (keys > 1 && !routine.amcanmulticol, "multicolumn indexes"),
        (included > 0 && !routine.amcaninclude, "included columns"),
        (keys + included > pg_sys::INDEX_MAX_KEYS as usize, "so many columns"),
    ];
    lacks.iter().find(|lack| lack.0).map_or(Ok((method, routine)), |lack| Err(unsupported_by(method, lack.1)))
}

fn unsupported_by(method: Method, feature: &str) -> Message {
    Message::unsupported(format!("access method \"{}\" does not support {feature}", method.name()))
}

/// Simplifies an index expression as the planner does its own copy, or it would match no query. Refuses one that is not
/// immutable, or that uses a system column or a whole row.
fn checked(expression: Node) -> PgResult<Node> {
    let simplified = expression.simplified();
    if !simplified.is_immutable() {
        Err(Message::new(ERRCODE_INVALID_OBJECT_DEFINITION, "functions in an index must be marked IMMUTABLE"))
    } else if simplified.variables().any(|variable| variable.varattno <= 0) {
        Err(Message::unsupported("an index on a system column or a whole row cannot be priced"))
    } else {
        Ok(simplified)
    }
}

fn conjuncts(clause: Node, memory: &Memory) -> PgResult<Vec<Node>> {
    let conjuncts = checked(clause)?.conjuncts();
    Ok(memory.hold(|| conjuncts.map(Ptr::copy).collect()))
}

fn options(
    statement: Ptr<pg_sys::IndexStmt>,
    routine: pg_sys::IndexAmRoutine,
    columns: &[Column],
    method: Method,
) -> Options {
    statement.validate_options(&routine);
    let written = |name| statement.option(name)?.text().parse().ok();
    let allowed = statement.option(c"deduplicate_items").is_none_or(|option| option.is_on());
    let can_share =
        |it: &Column| it.class.as_ref().is_some_and(|class| support::equal_means_identical(class, it.collation));
    Options {
        fill_percent: written(c"fillfactor"),
        range_pages: written(c"pages_per_range"),
        deduplicates: method == Method::Btree && allowed && columns.iter().all(can_share),
    }
}

struct Resolver<'a> {
    table: Oid,
    method: Method,
    routine: pg_sys::IndexAmRoutine,
    classes: &'a Classes,
    memory: &'a Memory,
}

impl Resolver<'_> {
    fn column(&self, element: Ptr<pg_sys::IndexElem>, is_key: bool) -> PgResult<Column> {
        let is_ordered = element.ordering != SortByDir::SORTBY_DEFAULT
            || element.nulls_ordering != SortByNulls::SORTBY_NULLS_DEFAULT;
        if !is_key
            && (is_ordered || !element.expr.is_null() || !element.opclass.is_null() || !element.collation.is_null())
        {
            return Err(Message::unsupported("INCLUDE takes only plain columns"));
        }
        let written = element.at(|it| it.expr).map_or_else(|| self.variable(element), Ok)?;
        let type_oid = written.type_oid();
        let simplified = checked(written)?;
        let is_column = simplified.bare().cast::<pg_sys::Var>().is_some();
        if is_ordered && !self.routine.amcanorder {
            return Err(unsupported_by(self.method, "ASC, DESC or NULLS"));
        }
        let collation = element.collation().unwrap_or(written.collation());
        if (collation == Oid::INVALID) != (catalog::type_collation(type_oid) == Oid::INVALID) {
            return Err(Message::new(ERRCODE_INDETERMINATE_COLLATION, "a key's collation does not fit its type"));
        }
        let class = if is_key { Some(self.class(element, type_oid)) } else { None };
        let descending = element.ordering == SortByDir::SORTBY_DESC;
        let nulls_first = match element.nulls_ordering {
            SortByNulls::SORTBY_NULLS_DEFAULT => descending,
            given => given == SortByNulls::SORTBY_NULLS_FIRST,
        };
        Ok(Column {
            expression: self.memory.hold(|| if is_column { simplified.bare() } else { simplified }.copy()),
            operand: Operand::column(""),
            type_oid,
            collation,
            class_options: class
                .as_ref()
                .map_or(Ok(ClassOptions::default()), |class| self.class_options(element, class))?,
            can_return: class.as_ref().is_none_or(|class| support::can_return(class, type_oid)),
            largest_bytes: class
                .as_ref()
                .and_then(|class| stored::summary_size(class, type_oid))
                .or_else(|| operand::largest_size(simplified.bare())),
            class,
            descending,
            nulls_first,
        })
    }

    fn variable(&self, element: Ptr<pg_sys::IndexElem>) -> PgResult<Node> {
        let name = text::decode(element.string(|it| it.name).unwrap_or_default().to_bytes());
        let missing = || Message::new(ERRCODE_UNDEFINED_COLUMN, format!("column \"{name}\" does not exist"));
        Ok(Node::column(self.table, catalog::column_number(self.table, &name).ok_or_else(missing)?))
    }

    fn class(&self, element: Ptr<pg_sys::IndexElem>, type_oid: Oid) -> Class {
        let oid = element.operator_class(type_oid, self.method);
        self.classes.get(oid).expect("an operator class was created during this call").clone()
    }

    fn class_options(&self, element: Ptr<pg_sys::IndexElem>, class: &Class) -> PgResult<ClassOptions> {
        let Some(declare) = class.function(self.routine.amoptsprocnum.into()) else {
            let fault = || {
                Message::new(ERRCODE_INVALID_PARAMETER_VALUE, format!("operator class {} has no options", class.name))
            };
            return if element.opclassopts.is_null() { Ok(ClassOptions::default()) } else { Err(fault()) };
        };
        Ok(self.memory.hold(|| element.class_options(declare)))
    }
}
