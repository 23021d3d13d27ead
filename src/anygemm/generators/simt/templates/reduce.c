% from "common.c" import kernel, one_result, read, finish with context
// The second launch of split-K. Each thread adds one result's partial sums, always in the same order, and applies the
// epilogue. It loads several sums before adding any, so that the loads are in flight together.
// The view `partial` has a row for each split and a column for each result.
% call kernel()
%   call one_result()
Sum total = {{identity}};
for (Index split = 0; split < split_count; split += {{in_flight}}) {
%   for next in range(in_flight)
    const Sum share_{{next}} = {{ read(partial, "min(split + {}, split_count - 1)".format(next), "result") }};
%   endfor
%   for next in range(in_flight)
    if (split + {{next}} < split_count) { total = add(total, share_{{next}}); }
%   endfor
}
{{ finish(["row"], ["column"], "total") }}
%   endcall
% endcall
