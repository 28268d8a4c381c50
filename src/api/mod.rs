//! Each SQL function checks its arguments, calls inward, and shapes rows as sql/ declares them.

mod approx;
mod arguments;
mod fleet;
mod queue;
mod recommend;
mod report;
#[cfg(feature = "ablation")]
mod timing;
mod traffic;
mod train;
mod upgrade;
mod what_if;
mod worker;

use crate::capture::Pause;
use crate::pg::function::{self, Call, SqlFunction};
use crate::pg::store;

/// What these functions run is not traffic.
macro_rules! sql_functions {
    ($($symbol:ident => $body:path,)*) => {
        function::export! {
            $($symbol => |call| {
                let _pause = Pause::new();
                $body.invoke(call)
            },)*
        }
    };
}

#[cfg(feature = "ablation")]
sql_functions! {
    stis_time_plans => timing::time_plans,
}

sql_functions! {
    stis_recommend => recommend::recommend,
    stis_train => train::train,
    stis_what_if => what_if::what_if,
    stis_explain => what_if::explain,
    stis_workload => traffic::workload,
    stis_status => worker::status,
    stis_apply => worker::apply,
    stis_revert => worker::revert,
    stis_keep => worker::keep,
    stis_reset => traffic::reset,
    stis_approx => approx::approx,
    stis_approx_part => approx::part,
    stis_approx_train => approx::train,
    stis_approx_drop => approx::drop_model,
    stis_approx_models => approx::list,
    stis_send => queue::send,
    stis_send_batch => queue::send_batch,
    stis_next => queue::next,
    stis_ack => queue::ack,
    stis_ack_batch => queue::ack_batch,
    stis_retry => queue::retry,
    stis_access => queue::access,
    stis_drop_channel => queue::drop_channel,
    stis_train_channel => queue::train,
    stis_queue => queue::backlog,
    stis_set_aside => queue::set_aside,
    stis_report => report::report,
    stis_add_standby => fleet::add_standby,
    stis_remove_standby => fleet::remove_standby,
    stis_standby_news => fleet::standby_news,
    stis_ask_status => fleet::statuses,
    stis_ask_advice => fleet::advice,
    stis_make_dump_table => upgrade::make_dump_table,
    stis_hand_over_channels => upgrade::hand_over_channels,
}

function::export! {
    stis_stored_rows => |call: &Call| call.records(store::return_rows),
    stis_change_row => |call: &Call| call.trigger(store::change_row),
    stis_restore_row => |call: &Call| call.trigger(store::restore_row),
    stis_make_way => |call: &Call| call.event_trigger(|statement| {
        crate::worker::make_way_for(statement);
        store::refuse_new_name(statement)
    }),
    stis_after_grant => |call: &Call| call.event_trigger(|statement| {
        crate::queue::grants::after(statement);
        Ok(())
    }),
}
