//! Reads the server's trees without `unsafe` at each step.

use std::ffi::{CStr, c_char, c_void};
use std::ops::Deref;
use std::ptr::{NonNull, null_mut};

use pgrx::pg_sys::{self, NodeTag};

/// Points to a live structure in the server's memory, whose pointer fields are null or lead to others like it.
///
/// Nothing checks the lifetime: a structure made inside a sandbox must be copied to a `Memory` before it leaves.
pub struct Ptr<T>(NonNull<T>);

pub type Node = Ptr<pg_sys::Node>;

impl<T> Clone for Ptr<T> {
    fn clone(&self) -> Self {
        *self
    }
}

impl<T> Copy for Ptr<T> {}

impl<T> Deref for Ptr<T> {
    type Target = T;

    fn deref(&self) -> &T {
        // SAFETY: the caller of `new` promised that the structure is live.
        unsafe { self.0.as_ref() }
    }
}

impl<T> Ptr<T> {
    /// # Safety
    /// `raw` is null or is what this type describes, for as long as the result is used.
    pub unsafe fn new(raw: *mut T) -> Option<Self> {
        NonNull::new(raw).map(Self)
    }

    /// Moves a value into the current memory context.
    pub fn allocate(value: T) -> Self {
        Self(NonNull::new(allocate_array([value])).expect("palloc raises rather than return null"))
    }

    pub fn raw(self) -> *mut T {
        self.0.as_ptr()
    }

    /// Follows one of the structure's own pointer fields.
    pub fn at<U>(self, field: impl FnOnce(&T) -> *mut U) -> Option<Ptr<U>> {
        NonNull::new(field(&self)).map(Ptr)
    }

    /// Returns the nodes in one of the structure's own list fields.
    pub fn list<F: FnOnce(&T) -> *mut pg_sys::List>(self, field: F) -> Items {
        Items::of(self.at(field))
    }

    /// Returns one of the structure's own string fields.
    pub fn string(&self, field: impl FnOnce(&T) -> *const c_char) -> Option<&CStr> {
        // SAFETY: the caller of `new` promised that the structure's pointers are null or live.
        NonNull::new(field(self).cast_mut()).map(|text| unsafe { CStr::from_ptr(text.as_ptr()) })
    }
}

pub fn allocate_array<T>(values: impl IntoIterator<Item = T, IntoIter: ExactSizeIterator>) -> *mut T {
    let values = values.into_iter();
    let count = values.len();
    // SAFETY: palloc returns room for `count` values, aligned for any of the server's types.
    let array = unsafe { pg_sys::palloc(count * size_of::<T>()) }.cast::<T>();
    // SAFETY: `place` is below `count`.
    (0..count).zip(values).for_each(|(place, value)| unsafe { array.add(place).write(value) });
    array
}

pub fn make_list<T>(items: impl IntoIterator<Item = Ptr<T>>) -> *mut pg_sys::List {
    // SAFETY: the list starts empty and only grows by `lappend`.
    items.into_iter().fold(null_mut(), |list, item| unsafe { pg_sys::lappend(list, item.raw().cast()) })
}

/// Returns `None` if there are no OIDs.
pub fn make_oid_list(oids: impl IntoIterator<Item = pg_sys::Oid>) -> Option<Ptr<pg_sys::List>> {
    // SAFETY: the list starts empty and only grows by `lappend_oid`.
    unsafe { Ptr::new(oids.into_iter().fold(null_mut(), |list, oid| pg_sys::lappend_oid(list, oid))) }
}

/// Iterates over the non-null nodes of a list.
#[derive(Clone)]
pub struct Items(std::slice::Iter<'static, pg_sys::ListCell>);

impl Items {
    pub fn of(list: Option<Ptr<pg_sys::List>>) -> Self {
        Self(list.map_or(&[][..], Ptr::cells).iter())
    }

    /// # Safety
    /// `list` meets the requirements of `Ptr::new`.
    pub unsafe fn from_raw(list: *mut pg_sys::List) -> Self {
        // SAFETY: the caller vouches that the list is null or live.
        Self::of(unsafe { Ptr::new(list) })
    }

    pub fn of_type<T: Tagged>(self) -> impl DoubleEndedIterator<Item = Ptr<T>> + Clone {
        self.filter_map(Node::cast)
    }

    fn node(cell: &pg_sys::ListCell) -> Option<Node> {
        // SAFETY: a list of nodes holds pointers.
        unsafe { Ptr::new(cell.ptr_value.cast()) }
    }
}

impl Iterator for Items {
    type Item = Node;

    fn next(&mut self) -> Option<Node> {
        self.0.find_map(Self::node)
    }
}

impl DoubleEndedIterator for Items {
    fn next_back(&mut self) -> Option<Node> {
        self.0.by_ref().rev().find_map(Self::node)
    }
}

impl Ptr<pg_sys::List> {
    fn cells(self) -> &'static [pg_sys::ListCell] {
        // SAFETY: a list that is not null has `length` cells.
        unsafe { std::slice::from_raw_parts(self.elements, self.length as usize) }
    }

    /// Counts from one, as range tables and subplans do.
    pub fn numbered(self, number: usize) -> Option<Node> {
        Items::node(self.cells().get(number.checked_sub(1)?)?)
    }

    pub fn oids(self) -> impl Iterator<Item = pg_sys::Oid> {
        // SAFETY: any bits are an OID.
        self.cells().iter().map(|cell| unsafe { cell.oid_value })
    }
}

impl Ptr<pg_sys::Bitmapset> {
    pub fn members(self) -> impl Iterator<Item = i32> {
        // SAFETY: the call only reads the set.
        let next = move |&last: &i32| Some(unsafe { pg_sys::bms_next_member(self.raw(), last) }).filter(|&it| it >= 0);
        std::iter::successors(Some(-1), next).skip(1)
    }

    /// Reads a set of columns, which are stored with an offset to make room for the system columns.
    pub fn column_numbers(self) -> impl Iterator<Item = i16> {
        self.members().map(|member| (member + pg_sys::FirstLowInvalidHeapAttributeNumber) as i16)
    }
}

/// Marks a structure that starts with a node tag.
pub trait Tagged {
    fn has(tag: NodeTag) -> bool;
}

impl<T: Tagged> Ptr<T> {
    pub fn node(self) -> Node {
        Ptr(self.0.cast())
    }

    pub fn cast<U: Tagged>(self) -> Option<Ptr<U>> {
        U::has(self.node().type_).then_some(Ptr(self.0.cast()))
    }

    /// Makes a deep copy in the current memory context.
    pub fn copy(self) -> Self {
        // SAFETY: a node's copy is a node of the same type.
        unsafe { Ptr::new(pg_sys::copyObjectImpl(self.raw().cast::<c_void>()).cast()) }.unwrap_or(self)
    }
}

macro_rules! tagged {
    ($($name:ident: $tags:pat,)*) => {
        $(impl Tagged for pg_sys::$name {
            fn has(tag: NodeTag) -> bool {
                #[allow(unused_imports)]
                use NodeTag::*;
                matches!(tag, $tags)
            }
        })*
    };
}

tagged! {
    Node: _,
    Expr: _,
    List: T_List,
    String: T_String,

    RawStmt: T_RawStmt,
    SelectStmt: T_SelectStmt,
    InsertStmt: T_InsertStmt,
    PrepareStmt: T_PrepareStmt,
    DeclareCursorStmt: T_DeclareCursorStmt,
    ExplainStmt: T_ExplainStmt,
    CreateTableAsStmt: T_CreateTableAsStmt,
    CopyStmt: T_CopyStmt,
    PLAssignStmt: T_PLAssignStmt,
    IndexStmt: T_IndexStmt,
    IndexElem: T_IndexElem,
    DefElem: T_DefElem,
    TypeName: T_TypeName,
    AlterTableStmt: T_AlterTableStmt,
    AlterTableCmd: T_AlterTableCmd,
    ColumnDef: T_ColumnDef,
    CreateStmt: T_CreateStmt,
    TableLikeClause: T_TableLikeClause,
    CommentStmt: T_CommentStmt,
    RenameStmt: T_RenameStmt,
    AlterObjectSchemaStmt: T_AlterObjectSchemaStmt,
    RefreshMatViewStmt: T_RefreshMatViewStmt,
    GrantStmt: T_GrantStmt,
    AccessPriv: T_AccessPriv,
    RoleSpec: T_RoleSpec,
    RangeVar: T_RangeVar,
    EventTriggerData: T_EventTriggerData,
    TriggerData: T_TriggerData,
    ReturnSetInfo: T_ReturnSetInfo,

    Query: T_Query,
    RangeTblEntry: T_RangeTblEntry,
    TargetEntry: T_TargetEntry,
    CommonTableExpr: T_CommonTableExpr,
    SortGroupClause: T_SortGroupClause,
    JoinExpr: T_JoinExpr,
    SetOperationStmt: T_SetOperationStmt,
    MergeAction: T_MergeAction,
    RowMarkClause: T_RowMarkClause,

    Var: T_Var,
    Const: T_Const,
    Param: T_Param,
    Aggref: T_Aggref,
    WindowFunc: T_WindowFunc,
    FuncExpr: T_FuncExpr,
    OpExpr: T_OpExpr,
    ScalarArrayOpExpr: T_ScalarArrayOpExpr,
    RowCompareExpr: T_RowCompareExpr,
    BoolExpr: T_BoolExpr,
    SubLink: T_SubLink,
    SubPlan: T_SubPlan,
    AlternativeSubPlan: T_AlternativeSubPlan,
    FieldSelect: T_FieldSelect,
    RelabelType: T_RelabelType,
    CoerceViaIO: T_CoerceViaIO,
    ArrayCoerceExpr: T_ArrayCoerceExpr,
    CollateExpr: T_CollateExpr,
    ArrayExpr: T_ArrayExpr,
    MinMaxExpr: T_MinMaxExpr,
    NullTest: T_NullTest,
    BooleanTest: T_BooleanTest,

    RestrictInfo: T_RestrictInfo,
    EquivalenceClass: T_EquivalenceClass,
    EquivalenceMember: T_EquivalenceMember,
    PathKey: T_PathKey,
    IndexOptInfo: T_IndexOptInfo,
    PlannerInfo: T_PlannerInfo,
    RelOptInfo: T_RelOptInfo,

    Path: _,
    IndexPath: T_IndexPath,
    IndexClause: T_IndexClause,
    BitmapHeapPath: T_BitmapHeapPath,
    BitmapAndPath: T_BitmapAndPath,
    BitmapOrPath: T_BitmapOrPath,
    AppendPath: T_AppendPath,
    MergeAppendPath: T_MergeAppendPath,
    JoinPath: T_NestPath | T_MergePath | T_HashPath,
    MergePath: T_MergePath,
    HashPath: T_HashPath,
    // Each of these starts as a MaterialPath does, with its one input.
    MaterialPath: T_MaterialPath | T_SubqueryScanPath | T_MemoizePath | T_UniquePath | T_GatherPath | T_GatherMergePath
        | T_ProjectionPath | T_ProjectSetPath | T_SortPath | T_IncrementalSortPath | T_GroupPath | T_UpperUniquePath
        | T_AggPath | T_GroupingSetsPath | T_WindowAggPath | T_LockRowsPath | T_ModifyTablePath | T_LimitPath,
    MemoizePath: T_MemoizePath,
    UniquePath: T_UniquePath,
    AggPath: T_AggPath,
    GroupingSetsPath: T_GroupingSetsPath,
    RollupData: T_RollupData,
    MinMaxAggPath: T_MinMaxAggPath,
    MinMaxAggInfo: T_MinMaxAggInfo,
    SetOpPath: T_SetOpPath,
    RecursiveUnionPath: T_RecursiveUnionPath,

    PlanInvalItem: T_PlanInvalItem,
    Plan: _,
    ModifyTable: T_ModifyTable,
    Append: T_Append,
    MergeAppend: T_MergeAppend,
    BitmapAnd: T_BitmapAnd,
    BitmapOr: T_BitmapOr,
    Scan: T_IndexScan | T_IndexOnlyScan | T_BitmapHeapScan,
    SubqueryScan: T_SubqueryScan,
    CustomScan: T_CustomScan,
    IndexScan: T_IndexScan,
    IndexOnlyScan: T_IndexOnlyScan,
    BitmapIndexScan: T_BitmapIndexScan,
    Join: T_NestLoop | T_MergeJoin | T_HashJoin,
}

/// Holds a memory context for what must outlive a sandbox.
pub struct Memory(pg_sys::MemoryContext);

impl Memory {
    /// Creates a child of the current context, which frees it in the end.
    pub fn new() -> Self {
        let parent = current_memory();
        let sizes = (pg_sys::ALLOCSET_DEFAULT_INITSIZE, pg_sys::ALLOCSET_DEFAULT_MAXSIZE);
        // SAFETY: the name is static.
        Self(unsafe { pg_sys::AllocSetContextCreateInternal(parent, c"stis".as_ptr(), 0, sizes.0 as _, sizes.1 as _) })
    }

    pub fn hold<T>(&self, make: impl FnOnce() -> T) -> T {
        in_context(self.0, make)
    }

    /// Frees at once all that `work` allocates, so its result must hold no pointer.
    pub fn scratch<T>(&self, work: impl FnOnce() -> T) -> T {
        let result = self.hold(work);
        // SAFETY: the context is alive and no longer current.
        unsafe { pg_sys::MemoryContextReset(self.0) };
        result
    }
}

/// `context` must be alive.
pub(super) fn in_context<T>(context: pg_sys::MemoryContext, make: impl FnOnce() -> T) -> T {
    // SAFETY: both contexts are alive. After an error, the sandbox puts the right one back.
    let previous = unsafe { pg_sys::MemoryContextSwitchTo(context) };
    let made = make();
    // SAFETY: the previous context is still alive.
    unsafe { pg_sys::MemoryContextSwitchTo(previous) };
    made
}

pub fn current_memory() -> pg_sys::MemoryContext {
    // SAFETY: only this thread writes the variable.
    unsafe { pg_sys::CurrentMemoryContext }
}

/// Points to the columns of a catalog row, which are laid out as `T`.
pub(super) fn fixed_part<T>(tuple: Ptr<pg_sys::HeapTupleData>) -> *const T {
    tuple.at(|it| it.t_data).map_or(std::ptr::null(), |it| it.raw().wrapping_byte_add(it.t_hoff.into()).cast())
}
