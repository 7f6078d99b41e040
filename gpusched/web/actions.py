"""Cancelling and retrying from the dashboard. Each asks first, and acts on the form's POST."""

from flask import Blueprint, abort, redirect, render_template, request, url_for
from werkzeug import Response

from gpusched import protocol
from gpusched.errors import InputError, NotFound
from gpusched.services import jobs, retries
from gpusched.web.arguments import current_runtime
from gpusched.web.sign_in import require_session

blueprint = Blueprint("actions", __name__)


@blueprint.route("/jobs/<id>/<any(cancel, retry):action>", methods=["GET", "POST"])
def act(id: str, action: str) -> Response | str:
    require_session()
    runtime = current_runtime()
    try:
        if request.method != "POST":
            target, job = jobs.target(runtime, id), jobs.show(runtime, id)
            return render_template("confirm.html", job=job, counts=target["counts"], action=action)
        if action == "cancel":
            jobs.cancel(runtime, id)
        else:
            retries.retry(runtime, id, protocol.Retry(), is_local=False)
    except InputError as error:
        abort(404 if isinstance(error, NotFound) else 409, str(error))
    return redirect(url_for("pages.job", id=id), 303)
