{{ product.heading|comment }}
//
// Strides count elements. Each array starts where its GPUBuffer does, which needs the usage STORAGE.
//
//     const product = await create(device);   // a GPUDevice with the default limits
//     product.run({ {{ product.arrays|join(", ", "name") }} });   // submits the product, and does not wait for it
//
// To add the product to a compute pass of your own, call `product.bind({ {{ product.arrays|join(", ", "name") }} })` once, and call the
// function that it returns with each pass. `product.destroy()` frees the scratch buffers.

// The bytes that each array's buffer needs.
export const sizes = {{ plan.sizes|tojson }};

export function create(device) {
    return createProduct(device, plan, sources);
}

{% include "dispatching.js" %}


const plan = {
    sizes,
    scratch: {{ plan.scratch|tojson }},
    dispatches: [
% for dispatch in plan.dispatches
        {  // {{ dispatch.summary }}
            source: {{ dispatch.source }},
            entry: "{{ dispatch.entry }}",
            grid: {{ dispatch.grid|tojson }},
            parameters: {{ dispatch.parameters|tojson }},
            bindings: [
%   for binding in dispatch.bindings
                {{ binding|tojson }},
%   endfor
            ],
        },
% endfor
    ],
};

const sources = [
% for source in sources
`
{{ source|replace("`", "'") }}`,
% endfor
];
